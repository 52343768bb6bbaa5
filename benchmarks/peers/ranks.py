"""Four tensor-parallel ranks, each with its heads in paged buffers, over TCP with and without TLS."""

import contextlib
import time
from typing import Any

import numpy as np

import kvcairn
from benchmarks.peers import own_node
from kvcairn_cli.bench import limits, nodes
from kvcairn_cli.bench.cache import BenchTarget
from kvcairn_cli.bench.client_pool import ClientPool
from kvcairn_cli.bench.rounds import Group, Path, load_path, measure
from kvcairn_cli.bench.work import Bytes, Payload, Work
from kvcairn_cli.bench.worker import BenchFailed, Client, Span
from kvcairn_cli.common.options import Failure

RANKS, BLOCK = 4, 16


class Rank(Client):
    def __init__(self, payload: Payload, work: Work, target: BenchTarget) -> None:
        super().__init__(payload)
        shape, cache = work.shape, target.connect(shared_memory=False)
        # An engine's blocks are scattered. Source and target use the same ones, so they must end up equal.
        self._blocks = np.random.default_rng(0).permutation(work.tokens // BLOCK)

        def register(memory: Bytes) -> Any:
            form = (shape.layers, len(self._blocks), shape.kv_heads // RANKS, BLOCK, 2 * shape.head_size)
            layers = [
                kvcairn.Buffer(layer, "packed", BLOCK) for layer in memory.view(np.float16).reshape(form)
            ]
            return cache.register(shape.space(target.model), layers, rank=payload.number, ranks=RANKS)

        self._source, self._target = register(payload.source), register(payload.target)

    def store(self, ticket: bytes) -> None:
        self._source.store(kvcairn.Ticket.from_bytes(ticket), self._blocks).wait()

    def load(self, ticket: bytes) -> None:
        try:
            self._target.load(kvcairn.Ticket.from_bytes(ticket), self._blocks).wait()
        except kvcairn.LoadFailed as error:
            raise BenchFailed(str(error)) from error


def _paths(
    stack: contextlib.ExitStack,
    way: str,
    pool: ClientPool,
    work: Work,
    target: BenchTarget,
    admin: BenchTarget,
) -> Group:
    """This process is the coordinator, and the time includes its part and the tickets' way to the ranks."""
    team, space = pool.add(Rank, work, target), work.shape.space(target.model)
    cache, tokens = stack.enter_context(target.connect(shared_memory=False)), work.new_tokens()

    def renew() -> None:
        nodes.purge(admin)
        tokens[:] = work.new_tokens()

    def store() -> list[Span]:
        started, write = time.monotonic(), cache.prepare(space, tokens)
        if ticket := write.ticket.result():
            team.call("store", ticket.to_bytes())
        if (stored := write.stored.result()) != work.tokens:
            raise Failure(f"only {stored} of {work.tokens} tokens were stored")
        return [(started, time.monotonic())]

    def load() -> list[Span]:
        started = time.monotonic()
        with cache.match(space, tokens) as hit:
            if not hit.ticket or hit.length != work.tokens:
                raise Failure(f"only {hit.length} of {work.tokens} tokens were found")
            team.call("load", hit.ticket.to_bytes())
        return [(started, time.monotonic())]

    loading = load_path(f"ranks_{way}_load", team, f"raw_{way}")
    loading.run = load
    return [Path(f"ranks_{way}_store", work.size, store, renew, limit=f"raw_{way}"), loading]


def memory(work: Work) -> int:
    return 10 * work.size


def run(work: Work, rounds: int) -> dict[str, Path]:
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ClientPool(RANKS, work.size // RANKS))
        room = 2 * nodes.host_bytes(work.size)  # One write takes at most half of it.
        plain, (tenant, admin, tls) = own_node.plain(stack, room), own_node.secured(stack, room)
        groups = [
            *limits.raw_streams(stack, pool, tls),
            _paths(stack, "tls", pool, work, tenant, admin),
            *limits.raw_streams(stack, pool),
            _paths(stack, "tcp", pool, work, plain, plain),
        ]
        return measure(groups, rounds)
