"""Health checks that go through the node's own port, as an engine would."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Iterator

import numpy as np

import kvcairn
from kvcairn.interfaces.node import ArrayStore, Peer, Worker, load_arrays
from kvcairn.model.identity import Origin
from kvcairn.model.keys import Keys
from kvcairn.protocol import messages as wire
from kvcairn.util.counters import Counters
from kvcairn_node.index.index import PROBE_MODEL

# Under this name the node's own traffic is left out of the metrics.
PROBE_ENGINE = "kvcairn-probe"

TIMEOUT_SECONDS = 2.0

_SPACE = kvcairn.Space(PROBE_MODEL, kvcairn.Layout(1, 1, 64, "uint8"), page_tokens=4)
# It is full of what is leased, pinned or within quotas, which it is there to serve.
_BUSY = ("no_room", "too_large")


class Unhealthy(Exception):
    """A health check has failed."""


@contextlib.contextmanager
def _probing(node: Peer) -> Iterator[tuple[Peer, Keys]]:
    """A new connection to the node, and keys that it has never seen."""
    dialer = dataclasses.replace(node.dialer, engine=PROBE_ENGINE)
    peer = Peer(node.address, node.name, dialer, TIMEOUT_SECONDS, shared_memory=False)
    try:
        yield peer, Keys(_SPACE.info, [secrets.randbits(32) for _ in range(_SPACE.page_tokens)])
    except (OSError, kvcairn.LoadFailed) as error:
        raise Unhealthy(str(error)) from error
    finally:
        peer.close()


def check_alive(node: Peer) -> None:
    """Check that a lookup is answered. A busy or broken tier is no reason to restart a node."""
    with _probing(node) as (peer, keys):
        peer.ask(wire.Match(b"".join(keys.chain), False), wire.Found)


def check_ready(node: Peer) -> None:
    """Check that a new page is stored, found and loaded intact. It is dropped afterwards."""
    with _probing(node) as (peer, keys):
        kv = np.random.default_rng().integers(0, 256, (1, 2, 1, keys.length, 64), np.uint8)
        origins = [(keys.length, Origin("", PROBE_ENGINE, "", time.time(), born=time.monotonic()))]
        store = ArrayStore(_SPACE, keys, kv, None, [], origins, copy=True)
        store.copy()
        if cut := store.send(peer, wire.Found(), Worker(Counters())).cut:
            if cut in _BUSY:
                return
            raise Unhealthy(f"a store was dropped: {cut}")
        lease = peer.ask(wire.Acquire(b"", keys.chain[-1], False), wire.Leased).lease
        if not lease:
            raise Unhealthy("a stored page was not found")
        try:
            ticket = kvcairn.Ticket(
                str(peer.address), peer.incarnation, lease, keys.length, _SPACE.digest, keys.chain[-1], 0
            )
            loaded, *_ = load_arrays(peer, _SPACE, ticket, None, False, Counters())
            peer.ask(wire.Discard(lease, 0), wire.Done)
        finally:
            peer.tell(wire.Release(lease))
    if not np.array_equal(loaded, kv):
        raise Unhealthy("a stored page came back changed")
