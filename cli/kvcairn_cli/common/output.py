"""How commands print."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

import msgspec
import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _plain(value: Any) -> Any:
    """A value as JSON takes it, with digests in hex."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.hex() if isinstance(value, bytes) else value


def print_json(value: Any) -> None:
    print(json.dumps(_plain(value)), flush=True)


def printable(text: str) -> str:
    """The text with nothing that could steer a terminal, since names come from clients."""
    return "".join(character if character.isprintable() else "?" for character in text)


def table(headings: str, rows: Sequence[Sequence[object]]) -> str:
    cells = [headings.split(), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def rate(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def when(time: float) -> str:
    return datetime.fromtimestamp(time).astimezone().isoformat(" ", "seconds")


def unreachable(errors: dict[str, str]) -> list[str]:
    return [printable(f"{address}  unreachable: {why}") for address, why in errors.items()]
