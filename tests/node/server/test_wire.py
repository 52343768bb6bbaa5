"""Stores and loads as a client may say them, which is not always as ours does."""

import contextlib
import time
from types import SimpleNamespace

import numpy as np
import pytest

from kvcairn.model import page_format
from kvcairn.model.identity import Origin
from kvcairn.model.keys import Keys
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError
from kvcairn.protocol.dialer import Connection, Dialer
from kvcairn_node.server.requests import parts
from tests.support import ATTENTION, PAGE_BYTES, Run, metric, wait_for

SIZE, SLICES = page_format.page_bytes(ATTENTION), page_format.page_slices(ATTENTION.layout)
DATA = SIZE - SLICES * page_format.SUM_BYTES
HALF, ALL, LOW, HIGH = DATA // 2, range(SLICES), range(SLICES // 2), range(SLICES // 2, SLICES)
KEYS = Keys(ATTENTION.info, range(ATTENTION.page_tokens))
A, B = "the credential of a", "the credential of b"
FILLING = b"\x07"


@pytest.fixture
def dial(stack):
    def opened(node, credential=""):
        connection = Connection.open(node.address, "", Dialer("", lambda: credential), 30)
        stack.enter_context(connection.socket)
        return connection

    return opened


@pytest.fixture
def used_node(local_node, connect, tmp_path):
    """Its one page of room has another tenant's bytes."""
    (tenants := tmp_path / "tenants").write_text(
        f'[tenants.a]\ncredentials = ["{A}"]\n[tenants.b]\ncredentials = ["{B}"]\n'
    )
    node = local_node(PAGE_BYTES, tenants=tenants, lease_seconds=1)
    assert Run(16).store(connect(node, credential=A), ATTENTION) == 16
    return node


def packed(*ranges):
    return np.array(ranges, np.int64).tobytes()


def part(numbers, *ranges):
    return wire.Slices(np.array(numbers, np.uint32).tobytes(), packed(*ranges)), wire.Slices()


def prepare(**fields):
    origins, fields = [(16, Origin("", "", "", 1.0))], {"slices": (SLICES, 0)} | fields
    return wire.Prepare(KEYS.space, b"".join(KEYS.chain), SIZE, origins, **fields)


def send(connection, own):
    """All that it undertook to send, once it has been placed."""
    placed = connection.receive(wire.Placed)
    assert not placed.transport and placed.places[0].extents == (b"", b"")
    taken = wire.Slices() if placed.places[0].refused else own[0]
    connection.write(memoryview(FILLING * int(np.frombuffer(taken.ranges, np.int64)[1::2].sum())))
    connection.send(wire.Commit())
    connection.write(memoryview(FILLING * len(taken.numbers)))


def stored_alone(connection, own, **fields):
    connection.send(prepare(part=own, transports=["shm"], **fields))
    with contextlib.suppress(ProtocolError):
        send(connection, own)
        return connection.receive(wire.Stored).length
    return 0


def stored_by_ranks(dial, node, all_parts):
    opened = (coordinator := dial(node, B)).ask(prepare(), wire.Opened)
    for own in all_parts:
        (rank := dial(node, B)).send(wire.Parts([(opened.write, own)], ["shm"]))
        with contextlib.suppress(ProtocolError):
            send(rank, own)
            rank.receive(wire.Done)
    return coordinator.receive(wire.Stored).length


def readable(connection):
    """What the tenant can read of the page, checksums first."""
    if not (lease := connection.ask(wire.Acquire(b"", KEYS.chain[-1], False), wire.Leased).lease):
        return None
    connection.ask(
        wire.Read(lease, 0, 1, (SIZE, 0), (packed((0, DATA), (DATA, SIZE - DATA)), b"")), wire.Batch
    )
    found = connection.read(SIZE)
    connection.send(wire.Release(lease))
    return found


NOT_WHOLE = {
    "a gap": [part(ALL, (0, HALF), (HALF + 1, HALF - 1))],
    "a gap between parts": [part(LOW, (0, HALF - 1)), part(HIGH, (HALF, HALF))],
    "an overlap as large as its gap": [part(ALL, (0, HALF), (HALF - 1, HALF))],
    "an overlap between parts": [part(LOW, (0, HALF)), part(HIGH, (HALF - 1, HALF))],
    "no slices": [part([], (0, DATA))],
    "no ranges": [part(ALL)],
    "a slice too few": [part(ALL[1:], (0, DATA))],
    "a slice twice": [part([0, *ALL[:-1]], (0, DATA))],
    "the same slices in two parts": [part(LOW, (0, HALF)), part(LOW, (HALF, HALF))],
    "a slice past the last": [part(range(1, SLICES + 1), (0, DATA))],
    "a range over the checksums": [part(ALL, (SIZE - DATA, DATA))],
}


@pytest.mark.parametrize("case", NOT_WHOLE)
def test_parts_that_do_not_make_a_whole_page_never_become_visible(used_node, dial, case):
    assert stored_by_ranks(dial, used_node, NOT_WHOLE[case]) == 0
    assert stored_alone(dial(used_node, B), NOT_WHOLE[case][0]) == 0
    assert readable(dial(used_node, B)) is None
    assert metric(used_node, "pages") == 0


def test_a_sealed_page_with_a_gap_never_becomes_visible(used_node, dial):
    verbatim = {"slices": (0, 0), "verbatim": True, "content_hashes": bytes(16)}
    assert stored_alone(dial(used_node, B), part([], (0, DATA)), **verbatim) == 0
    assert readable(dial(used_node, B)) is None
    assert stored_alone(dial(used_node, B), part([], (0, SIZE)), **verbatim) == 16


@pytest.mark.parametrize("senders", [1, 2])
def test_a_whole_page_holds_only_what_was_sent(used_node, dial, senders):
    if senders == 1:
        assert stored_alone(dial(used_node, B), part(ALL, (0, DATA))) == 16
    else:
        assert stored_by_ranks(dial, used_node, [part(HIGH, (HALF, HALF)), part(LOW, (0, HALF))]) == 16
    assert readable(dial(used_node, B)) == FILLING * SIZE


def test_another_tenant_cannot_add_to_a_write(used_node, dial):
    opened, own = (coordinator := dial(used_node, B)).ask(prepare(), wire.Opened), part(ALL, (0, DATA))
    assert dial(used_node, A).ask(wire.Parts([(opened.write, own)]), wire.Placed).places[0].refused
    assert coordinator.receive(wire.Stored).length == 0


def test_a_sender_in_the_arena_keeps_its_room_for_a_while_after_its_connection(
    local_node, connect, dial, monkeypatch
):
    cache, run, stored_meanwhile = connect(node := local_node(PAGE_BYTES)), Run(16), []
    monkeypatch.setattr(
        parts,
        "time",
        SimpleNamespace(
            monotonic=time.monotonic, sleep=lambda _: stored_meanwhile.append(run.store(cache, ATTENTION))
        ),
    )
    sender = dial(node)
    assert sender.ask(prepare(part=part(ALL, (0, DATA)), transports=["shm"]), wire.Placed).transport == "shm"
    sender.socket.close()
    wait_for(lambda: metric(node, "stores_total", outcome="abandoned"))
    assert stored_meanwhile == [0]
    assert run.store(cache, ATTENTION) == run.resumes_at(cache, ATTENTION) == 16


@pytest.mark.parametrize("size", [SIZE - 1, SIZE + 1])
def test_a_read_with_another_entry_size_drops_the_entry(node, connect, dial, size):
    (run := Run(64)).store(cache := connect(node), ATTENTION)
    with cache.match(ATTENTION, run.tokens) as hit:
        request = wire.Read(hit.ticket.lease, 2, 4, (size, 0), (packed((0, 8), (8, 0)), b""))
        with pytest.raises(ProtocolError, match=f"the node has {SIZE} bytes where {size} belong"):
            dial(node).ask(request, wire.Batch)
    assert run.resumes_at(cache, ATTENTION) == 32
    assert metric(node, "errors_total", kind="checksum") == 1


def attached(node):
    with node.storage.locked() as index:
        return len(index.residency.attached)


def test_a_dead_lease_among_live_ones_costs_only_its_own_loan(node, connect, dial):
    cache, runs = connect(node), [Run(16 * pages, seed=pages) for pages in (1, 2, 3)]
    for run in runs:
        run.store(cache, ATTENTION)
    hits, reader = [cache.match(ATTENTION, run.tokens) for run in runs], dial(node)
    hits[1].close()
    wait_for(lambda: metric(node, "leases") == 2)
    first, dead, last = reader.ask(wire.Borrow([h.ticket.lease for h in hits], ["shm"]), wire.Lent).sequences
    assert dead == [] and attached(node) == 4
    for (batch,), run in ((first, runs[0]), (last, runs[2])):
        assert batch.keys == b"".join(Keys(ATTENTION.info, run.tokens).chain[1:])
    reader.send(wire.Return({}))
    # Nothing is to be returned if nothing was lent.
    assert reader.ask(wire.Borrow([hits[1].ticket.lease], ["shm"]), wire.Lent).sequences == [[]]
    assert reader.ask(wire.Ping(), wire.Pong) and attached(node) == 0
    for hit in hits:
        hit.close()


def test_the_ranks_of_a_lease_share_one_loan_which_lasts_until_the_last_has_gone(local_node, connect, dial):
    cache, run, other = connect(node := local_node(4 * PAGE_BYTES)), Run(32), Run(64, seed=1)
    run.store(cache, ATTENTION)
    ranks = [dial(node) for _ in range(3)]
    with cache.match(ATTENTION, run.tokens) as hit:
        lent = [rank.ask(wire.Borrow([hit.ticket.lease], ["shm"]), wire.Lent) for rank in ranks]
    assert lent[0].sequences[0] and lent[0] == lent[1] == lent[2]
    (loan,) = node.services.loans._loans.values()
    assert loan.users == 3
    ranks[0].send(wire.Return({}))
    ranks[1].socket.close()
    wait_for(lambda: loan.users == 1 and not metric(node, "leases"))
    assert attached(node) == 2 and other.store(cache, ATTENTION) < 64
    ranks[2].send(wire.Return({}))
    wait_for(lambda: not attached(node))
    assert not node.services.loans._loans and other.store(cache, ATTENTION) == 64


def test_a_node_with_tenants_lends_nothing(used_node, connect, dial):
    with connect(used_node, credential=A).match(ATTENTION, Run(16).tokens) as hit:
        for credential in (A, B):
            request = wire.Borrow([hit.ticket.lease], ["shm", "ipc"])
            assert dial(used_node, credential).ask(request, wire.Lent).sequences == [[]]
