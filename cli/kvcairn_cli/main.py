"""The `kvcairn` command. Heavy imports wait for the subcommand that needs them."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kvcairn.util.release import release
from kvcairn_cli.admin.doctor import doctor
from kvcairn_cli.admin.drain import drain
from kvcairn_cli.admin.explain import explain
from kvcairn_cli.admin.purge import purge
from kvcairn_cli.admin.record import record
from kvcairn_cli.admin.status import status
from kvcairn_cli.admin.top import top
from kvcairn_cli.bench.command import bench
from kvcairn_cli.common.options import Failure
from kvcairn_cli.common.output import printable
from kvcairn_cli.dashboard.command import dashboard
from kvcairn_cli.demo.command import demo
from kvcairn_cli.replay.command import replay
from kvcairn_cli.servers.node import node
from kvcairn_cli.servers.route import route
from kvcairn_cli.servers.serve import serve
from kvcairn_node.config import StartError

ADMIN_COMMANDS = (status, top, dashboard, explain, doctor, drain, purge, record)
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


def make_app(commands: Sequence[Callable[..., None]], flags: Callable[..., None]) -> typer.Typer:
    made = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    made.callback()(flags)
    for command in commands:
        made.command(cls=_Command)(command)
    return made


class _LogLines(logging.Formatter):
    """A log format in which a name can neither forge a line nor steer a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def run(chosen: typer.Typer, name: str) -> None:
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


app = make_app((demo, node, serve, route, bench, replay, *ADMIN_COMMANDS), _version_flag)


def main() -> None:
    run(app, "kvcairn")
