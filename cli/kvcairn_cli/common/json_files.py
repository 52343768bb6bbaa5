"""Files of JSON values, as people and their editors save them."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvcairn_cli.common.options import Failure

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined have byte-order marks between their values.


def for_each_value(path: Path, take: Callable[[Any], object]) -> None:
    """A value may span lines. A ValueError from `take` ends the command, naming the value's first line."""
    text, decoder, at, line = _read_text(path), json.JSONDecoder(), 0, 1
    if text.startswith("version https://git-lfs"):  # What a plain clone of a public trace holds.
        raise Failure(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    while (space := _SPACE.match(text, at)) and (start := space.end()) < len(text):
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
            take(value)
        except json.JSONDecodeError as error:
            raise Failure(f"{path}, line {line}: not JSON: {error}") from error
        except (ValueError, RecursionError) as error:
            raise Failure(f"{path}, line {line}: {error}") from error
        line += text.count("\n", start, at)


def for_each_item(items: list[Any], take: Callable[[Any], object]) -> None:
    """A whole file may be one list, and then the line says little."""
    for number, item in enumerate(items, 1):
        try:
            take(item)
        except ValueError as error:
            raise ValueError(f"item {number}: {error}") from error


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Failure(
            f"{path}, line {line}: not UTF-8 text; give JSON or JSON lines, saved as UTF-8"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise Failure(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
