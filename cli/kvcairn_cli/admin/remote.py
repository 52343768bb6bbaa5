"""A cache as an administrator reaches it."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvcairn.interfaces.admin import Cluster, Peer
from kvcairn.protocol import admin_messages
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import M
from kvcairn.protocol.dialer import dialer_for
from kvcairn.util.address import Address, parse_addresses
from kvcairn_cli.common.options import Failure, parsed

if TYPE_CHECKING:  # Only `kubectl kvcairn` needs it, and with it the operator's names.
    from kvcairn_cli.admin.tunnels import Kubectl

TIMEOUT_SECONDS = 3.0
DEFAULT_CACHE = "127.0.0.1:7480"
KUBECTL: ContextVar["Kubectl | None"] = ContextVar("kubectl", default=None)  # Set by `kubectl kvcairn`.

CacheAddress = Annotated[
    str,
    typer.Option(
        "--cache",
        metavar="ADDRESS",
        envvar="KVCAIRN_CACHE",
        show_default=False,
        help=f"Nodes, by default {DEFAULT_CACHE}, and their --peers. Under kubectl, a CacheCluster's name.",
    ),
]


class Remote:
    """A cache's nodes, as an administrator asks them."""

    def __init__(self, cluster: Cluster, name: str = "") -> None:
        self.cluster, self.name = cluster, name
        self.errors: dict[str, str] = {}  # By address, for the nodes that did not answer the last question.

    def ask(
        self,
        request: wire.Message,
        expected: type[M],
        seconds: float = TIMEOUT_SECONDS,
        peers: Sequence[Peer] = (),
    ) -> dict[Peer, M]:
        """Every node's answer, or those of `peers`. Fails only if there is none."""
        asked = peers or self.cluster.peers(2 * TIMEOUT_SECONDS)
        answers = self.cluster.ask(asked, request, expected, seconds)
        self.errors = self.cluster.why_missing(asked, answers)
        if not answers:
            raise Failure(
                "no node answered: " + "; ".join(f"{node}: {why}" for node, why in self.errors.items())
            )
        # A node with two addresses is known to be one only once both have answered.
        return dict({peer.incarnation: (peer, answer) for peer, answer in reversed(answers.items())}.values())

    def states(self, models: bool = False) -> dict[str, admin_messages.NodeState]:
        answers = self.ask(admin_messages.Inspect(models), admin_messages.NodeState)
        return {str(peer.address): answers[peer] for peer in sorted(answers, key=lambda peer: peer.address)}


@contextlib.contextmanager
def reach(
    address: str,
    credential_file: Path | None,
    ca_file: Path | None,
    and_peers: bool = True,
    flag: str = "--cache",
    read_only: bool = False,
) -> Iterator[Remote]:
    """Connect to a cache. `read_only` chooses the credential under kubectl. Elsewhere the user does."""
    # Each command says itself what it could not reach.
    logging.getLogger("kvcairn").setLevel(logging.CRITICAL)
    if kubectl := KUBECTL.get():
        with (
            kubectl.reach(None if address == DEFAULT_CACHE else address, not and_peers, read_only) as (
                name,
                dialer,
            ),
            contextlib.closing(Cluster([name], dialer, TIMEOUT_SECONDS).start()) as cluster,
        ):
            yield Remote(cluster, str(kubectl.reached))
        return
    addresses: list[Address] = parsed(flag, parse_addresses, address)
    try:
        dialer = dialer_for("kvcairn-cli", None, credential_file, ca_file)
    except ValueError as error:
        raise Failure(str(error)) from error
    with contextlib.ExitStack() as clusters:

        def connect() -> Remote:
            return Remote(
                clusters.enter_context(
                    contextlib.closing(Cluster(addresses, dialer, TIMEOUT_SECONDS).start())
                ),
                address,
            )

        remote, named = connect(), list[Address]()
        with contextlib.suppress(Failure):
            states = remote.states() if and_peers else {}
            named = [
                peer for state in states.values() for text in state.peers for peer in parse_addresses(text)
            ]
        if set(named) - set(addresses):
            remote.cluster.close()
            addresses = list(dict.fromkeys([*addresses, *named]))
            remote = connect()
        yield remote
