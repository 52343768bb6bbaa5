"""The `kvcairn` command. Heavy imports wait for the subcommand that needs them."""

import logging
import sys
from typing import Annotated

import typer

from kvcairn._client import release
from kvcairn_cli.admin.doctor import doctor
from kvcairn_cli.admin.drain import drain
from kvcairn_cli.admin.explain import explain
from kvcairn_cli.admin.purge import purge
from kvcairn_cli.admin.status import status
from kvcairn_cli.admin.top import top
from kvcairn_cli.common import Failure
from kvcairn_cli.demo.command import demo
from kvcairn_cli.node import node
from kvcairn_cli.serve import serve
from kvcairn_node.config import StartError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (demo, node, serve, status, top, explain, doctor, drain, purge):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvcairn {release()}")
        raise typer.Exit


@app.callback()
def _before(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A KV cache tier for LLM inference that resumes a conversation at its exact token."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log = logging.getLogger("kvcairn")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def main() -> None:
    try:
        app(prog_name="kvcairn")
    except (Failure, StartError) as error:
        sys.exit(f"kvcairn: {error}")
