"""`kubectl kvcairn`: the administrator's commands, for a CacheCluster."""

import argparse
import sys
from typing import Annotated

import typer

from kvcairn_cli.admin import remote
from kvcairn_cli.admin.tunnels import Kubectl
from kvcairn_cli.common.signals import clean_up_on_sigterm
from kvcairn_cli.main import ADMIN_COMMANDS, run


def _flags_for_help(
    _namespace: Annotated[
        str, typer.Option("--namespace", "-n", metavar="NAME", help="As for kubectl.")
    ] = "",
    _context: Annotated[str, typer.Option("--context", metavar="NAME", help="As for kubectl.")] = "",
    _kubeconfig: Annotated[str, typer.Option("--kubeconfig", metavar="FILE", help="As for kubectl.")] = "",
) -> None:
    """Watch and manage a CacheCluster through port-forwards. If a namespace has several, say --cache NAME."""


def main() -> None:
    # kubectl's own flags may stand anywhere, so they are taken out first.
    parser = argparse.ArgumentParser("kubectl kvcairn", add_help=False, allow_abbrev=False)
    parser.add_argument("-n", "--namespace")
    parser.add_argument("--context")
    parser.add_argument("--kubeconfig")
    flags, sys.argv[1:] = parser.parse_known_args()
    remote.KUBECTL.set(Kubectl([f"--{name}={value}" for name, value in vars(flags).items() if value]))
    clean_up_on_sigterm()
    run("kubectl kvcairn", ADMIN_COMMANDS, _flags_for_help)
