"""Loads and stores of whole sequences: kvcairn, the other caches and the limits, in the same rounds."""

import contextlib
from collections.abc import Sequence

from benchmarks.peers import own_node
from benchmarks.peers.clients.others import PEERS
from kvcairn_cli.bench import limits, nodes
from kvcairn_cli.bench.cache import cache_paths
from kvcairn_cli.bench.client_pool import ClientPool
from kvcairn_cli.bench.command import COPIES
from kvcairn_cli.bench.rounds import Path, measure
from kvcairn_cli.bench.work import Work
from kvcairn_cli.common.options import Failure


def memory(work: Work, peers: Sequence[str]) -> int:
    copies = COPIES + sum(PEERS[peer][1] for peer in peers)
    processes = (work.clients + 1) * (550 if "lmcache" in peers else 150) << 20
    return int(copies * work.total) + nodes.host_bytes(work.total) + processes


def run(work: Work, rounds: int, peers: Sequence[str]) -> dict[str, Path]:
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ClientPool(work.clients, work.size))
        target = own_node.plain(stack, nodes.host_bytes(work.total))
        own, used_shared_memory = cache_paths(pool, work, target, lambda: nodes.purge(target))
        groups = [limits.memcpy(pool), *limits.raw_streams(stack, pool), own]
        for peer in peers:
            groups += PEERS[peer][0](stack, pool, work)
        paths = measure(groups, rounds)
        if not used_shared_memory():
            raise Failure("shm_load went over TCP")
        return paths
