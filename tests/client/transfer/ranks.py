"""One rank, as a process. Each line of input is an order with a ticket, and each of output an answer."""

import os
import signal
import sys

import numpy as np

import kvcairn
from kvcairn import Group, Layout, Space
from kvcairn_kernels.gpu_mover import GpuMover
from kvcairn_kernels.mover import Mover
from tests.client.transfer.reference import Rank, Sequence, Shape
from tests.support import wait_for

# Eight heads, fewer heads than ranks, and one latent that every rank has.
GROUPS = [
    Group(2, 8, 64, "float16"),
    Group(2, 2, 64, "float16"),
    Group(2, 1, 72, "float16", value_size=0, kind="mla"),
    Group(1, 4, 64, "float16", kind="window", window=40),
]
SPACE = Space("parallel@1", Layout(groups=GROUPS), 16)
SEQUENCE = Sequence(SPACE.layout, 203)


def shapes(ranks):
    return [Shape("packed" if ranks == 4 else "split", 8 * ranks)] * 2 + [Shape("latent"), Shape("packed")]


def die_half_way(move):
    def dying(mover, pieces, packed, gather):
        some = pieces[0].pages(0, 6)
        size = len(some.sums) * int((some.slices["rows"] * some.slices["row_bytes"]).sum())
        if packed.spans is not None:
            spans = packed.spans[: np.searchsorted(np.cumsum(packed.spans[:, 1]), size) + 1].copy()
            spans[-1, 1] -= spans[:, 1].sum() - size
            packed = packed._replace(spans=spans)
        move(mover, [some], packed, gather)
        os.kill(os.getpid(), signal.SIGKILL)

    return dying


if __name__ == "__main__":
    address, (number, ranks, *device) = sys.argv[1], map(int, sys.argv[2:])
    with kvcairn.connect(address, timeout=30, shared_memory=number % 2 == 0) as cache:
        rank = Rank(cache, SPACE, shapes(ranks), SEQUENCE.length, number, ranks, None, *device)
        if device:
            wait_for(lambda: cache.stats()["bytes_registered"])
        for order, packed in map(str.split, sys.stdin):
            ticket = kvcairn.Ticket.from_bytes(bytes.fromhex(packed))
            if order.startswith("die"):
                kind = GpuMover if device else Mover
                kind.move = die_half_way(kind.move)
            if order.endswith("load"):
                rank.check_load(ticket, SEQUENCE, by_layer=number % 3 == 0)
            else:
                rank.compute(SEQUENCE).buffers.store(ticket, rank.ids).wait()
            if order.startswith("last"):
                os._exit(0)
            print(ticket.length, flush=True)
