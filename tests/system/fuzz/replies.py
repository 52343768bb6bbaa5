"""Frames from a node. A client must give the stored bytes, a miss or LoadFailed, log no traceback, and
keep within the arena.
"""

import contextlib
import logging
import threading
from types import SimpleNamespace

import numpy as np

import kvcairn
from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.peer import Peer
from kvcairn.protocol import messages as wire
from kvcairn.protocol.dialer import Connection, Dialer
from kvcairn_kernels import _native, mover
from tests.system.fuzz import script

_USES = [script.use, script.use_buffers]


class _Node(script.Script):
    """A rank's store is answered apart, since its coordinator waits for an answer at the same time."""

    def __init__(self, items, has_ranks):
        for_rank = [item for item in items if has_ranks and script.is_a(item, "Placed", "Done")]
        super().__init__([item for item in items if not any(item is each for each in for_rank)])
        self._for_rank = script.Script(for_rank)

    def recv_into(self, buffer):
        if threading.current_thread().name.startswith("kvcairn-part"):
            return self._for_rank.recv_into(buffer)
        return super().recv_into(buffer)


def _guarded_arena(unexpected):
    memory = np.zeros(256 << 10, np.uint8)
    address, size = memory.ctypes.data, memory.size

    def move(pieces, packed, *rest):
        spans = packed.spans.tolist() if packed.address else []
        if not all(packed.address == address and 0 <= at <= at + n <= size for at, n in spans):
            unexpected.append(f"outside the arena: {spans}")
            raise OSError("outside the arena")
        return _native.move(pieces, packed, *rest)

    mover._native = SimpleNamespace(**vars(_native) | {"move": move})
    return SimpleNamespace(
        memory=memory, address=address, size=size, file=None, in_use=lambda: contextlib.nullcontext(True)
    )


def prepare(folder):
    examples = [
        [number, *script.recorded(use, shared_memory=shared)[1]]
        for number, use in enumerate(_USES)
        for shared in (False, True)
    ]
    unexpected, said = [], SimpleNamespace()
    logging.getLogger("kvcairn").exception = lambda *what: unexpected.append(logging.traceback.format_exc())
    Cluster._watch = lambda cluster: cluster._first_round.set()
    Connection.is_usable = lambda _: True
    Connection._greet = lambda _: wire.Welcome("node", wire.Pong())
    arena = _guarded_arena(unexpected)
    Peer.shared = lambda *_: arena
    dialer = Dialer("fuzz", connect=lambda *_: said.script)

    def attempt(items):
        has_ranks, arena.memory[:] = items[:1] == [1], 0
        said.script = _Node(items[1:], has_ranks)
        with kvcairn.Cache(
            [kvcairn.util.address.Address("127.0.0.1", 1)], dialer, 30, 1 << 20, True
        ).start() as cache:
            cache._cluster.all_peers()[0].status = wire.Pong()
            _USES[has_ranks](cache)
        assert not unexpected, unexpected

    return examples, attempt
