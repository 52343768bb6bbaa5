"""Frames from a client. A node must refuse or answer them, keep its books, and hold nothing afterwards."""

import dataclasses
import math
from types import SimpleNamespace

from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Progress
from kvcairn_node.server.requests import parts, storing
from kvcairn_node.storage.purging import Purging
from kvcairn_node.storage.storage import Storage
from tests.support import check_invariants
from tests.system.fuzz import script


def _apart(items):
    """What ranks say, which is each `Parts` with its bytes and its `Commit`, and the rest."""
    of_ranks, others, is_a_rank_s = [], [], False
    for item in items:
        if not isinstance(item, bytes) and not script.is_a(item, "Commit"):
            is_a_rank_s = script.is_a(item, "Parts")
        (of_ranks if is_a_rank_s else others).append(item)
    return of_ranks, others


def prepare(folder):
    uses = [script.use], [script.use_buffers], [script.use, script.administer]
    examples = [script.recorded(*each, shared_memory=shared)[0] for each in uses for shared in (False, True)]
    node = script.start_node().services
    wire.NODE_WAIT_SECONDS = storing._LOOK_SECONDS = parts._LINGER_SECONDS = 0
    # A real one would call the addresses that it is given.
    handover = SimpleNamespace(
        draining=False,
        writes_under_way=0,
        progress=Progress(),
        start=lambda *_: None,
        cancel=bool,
        expect_room=bool,
    )

    def attempt(items):
        script.count_leases_from_one()
        storage = Storage(node.config, node.storage.arena, None, None, node.metrics)
        fresh = dataclasses.replace(node, storage=storage, handover=handover, purging=Purging(storage))

        # A rank has a connection of its own, while its coordinator waits.
        of_ranks, others = _apart(items)

        def ranks_come_and_go(coordinator):
            script.answer(fresh, of_ranks)
            return not next(iter(fresh.writing.open.values())).is_complete

        storing._has_gone = ranks_come_and_go
        script.answer(fresh, others)
        with storage.locked() as index:
            index.let_go(index.leases.expire(math.inf))
            index.pins.expire(math.inf)
            check_invariants(index)
            assert not (index.residency.held or index.residency.attached or index.residency.incoming)
            assert not (index.shares.in_transfer.taken or index.shares.connections.taken)
        assert not (fresh.writing.open or handover.writes_under_way)

    return examples, attempt
