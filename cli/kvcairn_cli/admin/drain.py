"""`kvcairn drain`"""

import sys
import time
from typing import Annotated

import typer

from kvcairn.protocol import admin_messages
from kvcairn.util.address import parse_addresses
from kvcairn.util.sizes import format_size
from kvcairn_cli.admin.remote import reach
from kvcairn_cli.common.options import CaFile, CredentialFile, Failure, parsed
from kvcairn_cli.common.output import AsJson, print_json, printable

_POLL_SECONDS = 0.2
_LINE_SECONDS = 1.0


def _line(progress: admin_messages.Progress) -> str:
    sent = f", {format_size(progress.sent_bytes)} sent" if progress.sent_bytes else ""
    failed = f"; {progress.failed} not saved: {printable(progress.why)}" if progress.failed else ""
    return f"{progress.moved} of {progress.sequences} sequences saved{sent}{failed}"


def drain(
    node: Annotated[str, typer.Argument(help="The node's address, or under kubectl its pod.")],
    to: Annotated[
        str | None, typer.Option(metavar="H:P,...", help="Nodes to hand over to, besides its --peers.")
    ] = None,
    flush: Annotated[
        bool, typer.Option("--flush", help="For a restart: write to its disk, or else to Redis or S3.")
    ] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Let it take writes again.")] = False,
    as_json: AsJson = False,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Stop a node's writes, and hand its sequences to its peers, the most valuable first. Reads go on."""
    if cancel and (flush or to):
        raise Failure("--cancel saves nothing, and takes no --flush or --to")
    targets = tuple(map(str, parsed("--to", parse_addresses, to))) if to else ()
    with reach(node, credential_file, ca_file, and_peers=False, flag="NODE") as remote:
        states = remote.states()
        if len(states) + len(remote.errors) > 1:
            raise Failure(f"{node} is several nodes; name one of {', '.join([*states, *remote.errors])}")
        (state,) = states.values()
        if not (
            cancel or state.redis or state.s3 or ("disk" in state.tiers if flush else state.peers or targets)
        ):
            lack = "no disk and no Redis" if flush else "no peers: name some with --to, or use --flush"
            raise Failure(f"{node} has {lack}")
        request = admin_messages.Drain("cancel" if cancel else "flush" if flush else "hand-over", targets)
        (progress,), printed = remote.ask(request, admin_messages.Progress).values(), time.monotonic()
        while progress.state == "draining":
            time.sleep(_POLL_SECONDS)
            (progress,) = remote.ask(admin_messages.Drain("watch"), admin_messages.Progress).values()
            if time.monotonic() > printed + _LINE_SECONDS:
                printed = time.monotonic()
                print(_line(progress), file=sys.stderr, flush=True)
    if as_json:
        print_json(progress)
    elif progress.state == "serving":
        print(f"{node} takes writes again.")
    else:
        print(
            f"{_line(progress)}.\n{node} takes no writes until it restarts or gets `kvcairn drain --cancel`."
        )
    if progress.failed or (progress.state == "serving" and not cancel):
        raise typer.Exit(1)
