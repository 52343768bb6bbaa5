"""Health checks that go through the node's own port, as an engine would."""

import secrets

import numpy as np

import kvcairn
from kvcairn import _protocol as wire
from kvcairn._address import Address
from kvcairn_node.session import PROBE_ENGINE

TIMEOUT_SECONDS = 2.0

_SPACE = kvcairn.Space("kvcairn/probe@1", kvcairn.Layout(1, 1, 64, "uint8"), page_tokens=4)
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Unhealthy(Exception):
    pass


def _connect(node: Address) -> kvcairn.Cache:
    address = Address(_OWN_ADDRESS.get(node.host, node.host), node.port)
    return kvcairn.connect(str(address), engine=PROBE_ENGINE, timeout=TIMEOUT_SECONDS, shared_memory=False)


def _fresh_tokens() -> list[int]:
    return [secrets.randbits(32) for _ in range(_SPACE.page_tokens)]


def check_alive(node: Address) -> None:
    """A lookup is answered. A busy or broken tier is no reason to restart a node."""
    with _connect(node) as cache, cache.match(_SPACE, _fresh_tokens()) as hit:
        if hit.reason != "not_stored":
            raise Unhealthy(f"a lookup gave {hit.reason}")


def check_ready(node: Address) -> None:
    """A new page is stored, found and loaded intact, and then dropped."""
    tokens = _fresh_tokens()
    kv = np.random.default_rng().integers(0, 256, (1, 2, 1, len(tokens), 64), np.uint8)
    with _connect(node) as cache:
        if not cache.store(_SPACE, tokens, kv).result():
            if cache.stats()["stores_dropped_no_room"]:
                return  # Full of leased sequences, which it is busy serving.
            raise Unhealthy(f"a store was dropped: {', '.join(cache.stats())}")
        with cache.match(_SPACE, tokens) as hit:
            if not (hit.ticket and hit._peer):
                raise Unhealthy(f"a stored page was not found: {hit.reason}")
            try:
                loaded, _ = hit.load()
                with hit._peer.connection() as connection:
                    connection.send(wire.Discard(hit.ticket.lease, 0))
                    connection.receive(wire.Done)
            except (kvcairn.LoadFailed, OSError) as error:
                raise Unhealthy(str(error)) from error
    if not np.array_equal(loaded, kv):
        raise Unhealthy("a stored page came back changed")
