"""What the subcommands share."""

import importlib.util
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from kvcairn.util.sizes import parse_duration, parse_size

T = TypeVar("T")


def _local_path(text: str) -> Path:
    """A path as a user types it. Taken as they stand, some would make folders called `file:` or `~`."""
    if url := re.match(r"\w+://", text):
        raise typer.BadParameter(f"give a path on this machine, without {url[0]}")
    if ",/" in text:
        raise typer.BadParameter("give one path, not a list")
    if not text.strip():
        raise typer.BadParameter("the path is empty")
    return Path(os.path.expanduser(text))  # A shell leaves the ~ of --disk=~/cache alone.


def file_option(text: str, *names: str, metavar: str = "FILE", envvar: str | None = None) -> Any:
    """A flag that takes a path. Whoever reads the file says what is wrong with it."""
    return typer.Option(*names, metavar=metavar, parser=_local_path, envvar=envvar, help=text)


def seconds_option(text: str, least: float = 0, most: float = 365 * 86400) -> Any:
    def parse(given: str | float) -> float:
        try:
            return parse_duration(str(given), least, most)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error

    return typer.Option(metavar="DURATION", parser=parse, help=text)


CredentialFile = Annotated[
    Path | None,
    file_option("Holds the credential.  [default: $KVCAIRN_CREDENTIAL_FILE, or $KVCAIRN_CREDENTIAL]"),
]
CaFile = Annotated[
    Path | None, file_option("Use TLS, trusting these authorities.  [default: $KVCAIRN_CA_FILE]")
]
HostMemory = Annotated[str, typer.Option(metavar="SIZE", help="The host tier's size, reserved at start.")]
DiskDirectory = Annotated[Path | None, file_option("A directory for the disk tier.", "--disk", metavar="DIR")]
DiskSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The disk tier's size, reserved at start.")
]


class Failure(Exception):
    """Ends the command with this one message."""


def parsed(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise Failure(f"{flag}: {error}") from error


def disk_bytes(disk: Path | None, size: str | None) -> int:
    if (disk is None) != (size is None):
        raise Failure("--disk and --disk-size go together, as in --disk /var/cache/kvcairn --disk-size 4Gi")
    return 0 if size is None else parsed("--disk-size", parse_size, size)


def require_engine(command: str) -> None:
    missing = [
        name
        for name in ("torch", "transformers", "fastapi", "uvicorn", "aiohttp", "PIL")
        if not importlib.util.find_spec(name)
    ]
    if missing:
        raise Failure(
            f"`{command}` needs {', '.join(missing)}: install kvcairn with its engine extra, "
            'as with pip install ".[engine]" in a clone'
        )
