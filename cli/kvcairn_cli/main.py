"""The `kvcairn` command."""

import importlib
import logging
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kvcairn.util.release import release
from kvcairn_cli.common.imports import without_collections
from kvcairn_cli.common.options import Failure
from kvcairn_cli.common.output import printable
from kvcairn_node.config import StartError

# Each command is the function of its name in this module.
ADMIN_COMMANDS = {
    "status": "admin.status",
    "top": "admin.top",
    "dashboard": "dashboard.command",
    "explain": "admin.explain",
    "doctor": "admin.doctor",
    "drain": "admin.drain",
    "purge": "admin.purge",
    "record": "admin.record",
}
COMMANDS = {
    "demo": "demo.command",
    "node": "servers.node",
    "serve": "servers.serve",
    "route": "servers.route",
    "bench": "bench.command",
    "replay": "replay.command",
    **ADMIN_COMMANDS,
}
_SERVERS = ("node", "serve", "route")  # As is usual for those, a later setting overrides an earlier one.
_ADDRESS_LISTS = ("--cache", "--peers", "--to")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvcairn {release()}")
        raise typer.Exit


def _version_flag(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A KV cache tier for LLM inference that resumes a conversation at its exact token."""


class _Command(TyperCommand):
    """Refuses a flag that is given twice, where the parser would drop the first value in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, times in Counter(given).items():
            if times == 1 or flag.multiple or getattr(flag, "is_flag", False):
                continue
            if flag.opts[0] in _ADDRESS_LISTS:
                raise Failure(f"{flag.opts[0]} is given {times} times: give it once, with commas")
            if self.name not in _SERVERS:
                raise Failure(f"{flag.opts[0]} is given {times} times, and takes one value")
        return super().parse_args(ctx, args)


def make_app(
    commands: Mapping[str, str] = COMMANDS, flags: Callable[..., None] = _version_flag
) -> typer.Typer:
    made = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    made.callback()(flags)
    for name, module in commands.items():
        made.command(cls=_Command)(getattr(importlib.import_module(f"kvcairn_cli.{module}"), name))
    return made


class _LogLines(logging.Formatter):
    """A log format in which a name can neither forge a line nor steer a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def run(name: str, commands: Mapping[str, str], flags: Callable[..., None]) -> None:
    """Run the command line. It imports only the command that it names, or all for their help."""
    with without_collections():
        chosen = make_app(
            {each: commands[each] for each in sys.argv[1:2] if each in commands} or commands, flags
        )
    handler = logging.StreamHandler()
    handler.setFormatter(_LogLines("%(asctime)s %(levelname)s %(message)s"))
    log = logging.getLogger("kvcairn")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        chosen(prog_name=name)
    except (Failure, StartError) as error:
        sys.exit(printable(f"kvcairn: {' '.join(str(error).splitlines())}"))


def main() -> None:
    run("kvcairn", COMMANDS, _version_flag)
