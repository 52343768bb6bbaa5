"""Past a limit a node refuses at once, and a slow or silent client holds nothing for long."""

import contextlib
import http.client
import socket
import threading
import time
import tracemalloc

import msgspec
import numpy as np
import pytest

from kvcairn.model import page_format
from kvcairn.model.identity import MAX_PAGES, Origin
from kvcairn.model.keys import Keys
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import Channel, ProtocolError
from kvcairn_node import node as node_module
from kvcairn_node.index.quotas import shares
from kvcairn_node.server import caller, listener, session
from kvcairn_node.server.http import routes
from tests.support import ATTENTION, HYBRID, Run, http_get, metric, wait_for


@pytest.fixture
def dial(stack):
    def opened(address, greet=True):
        channel = Channel(stack.enter_context(socket.create_connection(address)))
        channel.allow(30)
        if greet:
            channel.send(wire.Hello([wire.VERSION]), wire.MAGIC)
            channel.receive(wire.Welcome)
        return channel

    return opened


@contextlib.contextmanager
def allocating_less_than(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def length(size):
    return memoryview(size.to_bytes(4, "little"))


def dribble(channel, byte):
    """Until the node hangs up."""
    with pytest.raises(ConnectionError):
        for _ in range(3000):
            channel.socket.sendall(byte)
            time.sleep(0.01)


def test_a_frame_past_the_limit_is_refused_by_its_length_alone(node, dial):
    stranger, known = dial(node.address, greet=False), dial(node.address)
    stranger.write(memoryview(wire.MAGIC))
    with allocating_less_than(1 << 20):
        for channel, most in ((stranger, wire.MAX_GREETING_BYTES), (known, wire.MAX_FRAME_BYTES)):
            channel.write(length(most + 1))
            with pytest.raises(ProtocolError, match=f"{most + 1} bytes is past the limit of {most}"):
                channel.receive(wire.Done)


def test_a_frame_that_is_announced_and_never_sent_takes_no_memory_and_soon_no_thread(node, dial, monkeypatch):
    monkeypatch.setattr(caller, "CLIENT_SECONDS", 0.5)
    channels = [dial(node.address) for _ in range(8)]
    with allocating_less_than(wire.MAX_FRAME_BYTES // 4):
        for channel in channels:
            channel.write(length(wire.MAX_FRAME_BYTES))
        for channel in channels:
            with pytest.raises(ConnectionResetError):
                channel.read(1)


def test_a_client_that_dribbles_loses_its_connection(node, dial, monkeypatch):
    monkeypatch.setattr(caller, "CLIENT_SECONDS", 0.3)
    monkeypatch.setattr(routes, "REQUEST_SECONDS", 0.3)
    (known := dial(node.address)).write(length(100_000))
    dribble(known, b"\0")
    (stranger := dial(node.address, greet=False)).write(memoryview(wire.MAGIC + length(4000)))
    dribble(stranger, b"\0")
    dribble(dial(node.http_address, greet=False), b"G")


@pytest.mark.parametrize("borrows", [False, True], ids=["read", "loan"])
def test_a_reader_that_stops_reading_gives_up_its_pages_and_its_lease(
    local_node, connect, dial, monkeypatch, borrows
):
    node, run = local_node(64 << 20, lease_seconds=2), Run(15_000)
    run.store(cache := connect(node), ATTENTION)
    monkeypatch.setattr(caller, "CLIENT_SECONDS", 0.3)
    lease, size = cache.match(ATTENTION, run.tokens).ticket.lease, page_format.page_bytes(ATTENTION)
    whole = np.array([0, size, size, 0], np.int64).tobytes()
    read = wire.Read(lease, 0, len(run.tokens) // ATTENTION.page_tokens, (size, 0), (whole, b""))
    dial(node.address).send(wire.Borrow([lease], ["shm"]) if borrows else read)
    wait_for(lambda: node.storage._residency.attached)
    wait_for(lambda: not (node.storage._residency.attached or metric(node, "leases")))


def test_too_many_tokens_are_refused_by_the_client_and_by_the_node(node, connect, dial):
    with pytest.raises(ValueError, match=f"can have {MAX_PAGES} pages"):
        connect(node).match(ATTENTION, np.zeros((MAX_PAGES + 1) * ATTENTION.page_tokens, np.uint32))
    with pytest.raises(ProtocolError, match=r"length <= \d+ - at `\$.chain`"):
        dial(node.address).ask(wire.Match(bytes(16 * (MAX_PAGES + 2)), False), wire.Found)


def test_a_state_past_the_host_tier_is_refused_before_a_byte_is_sent_or_evicted(node, connect, dial):
    (run := Run(40)).store(cache := connect(node), HYBRID)
    keys, origins = Keys(HYBRID.info, [1]), [(1, Origin("", "", "", 1.0))]

    def offer(size):
        checkpoint = wire.Checkpoint(keys.checkpoint(1), 1, size, bytes(16))
        return dial(node.address).ask(
            wire.Prepare(keys.space, keys.chain[0], 1, origins, b"", checkpoint), wire.Stored
        )

    assert offer(node.storage.host_bytes + 1).cut == offer(wire.MAX_ENTRY_BYTES).cut == "too_large"
    with pytest.raises(ProtocolError, match=r"checkpoint\.size"):
        offer(wire.MAX_ENTRY_BYTES + 1)
    assert run.resumes_at(cache, HYBRID) == 40


def test_connections_past_the_limit_are_told_so_and_later_ones_are_served(local_node, dial, monkeypatch):
    monkeypatch.setattr(shares, "MAX_CONNECTIONS", 8)
    monkeypatch.setattr(node_module, "MAX_HTTP_CONNECTIONS", 2)
    node, held = local_node(), []
    with pytest.raises(ProtocolError, match="its limit of 8 connections"):
        for _ in range(9):
            held.append(dial(node.address))
    held += [dial(node.http_address, greet=False) for _ in range(2)]
    assert dial(node.http_address, greet=False).read(12) == b"HTTP/1.0 503"
    for channel in held:
        channel.socket.close()

    def is_served():
        with contextlib.suppress(OSError):
            return http_get(f"{node.url}/readyz") == "ok\n"

    wait_for(is_served)


def test_a_node_that_cannot_start_a_thread_says_so_and_goes_on(node, dial, monkeypatch):
    class Exhausted(threading.Thread):
        def start(self):
            raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, pytest.raises(ProtocolError, match="no more threads"):
        patch.setattr(listener, "threading", type("Threading", (), {"Thread": Exhausted}))
        for _ in range(64):  # Each keeps a thread, with half a frame.
            dial(node.address).write(length(100))
    assert dial(node.address).ask(wire.Ping(), wire.Pong)


@pytest.mark.parametrize(
    ("path", "size", "status"),
    [
        ("/v1/locate", routes.MAX_BODY_BYTES + 1, 413),
        ("/v1/locate", "000000000999999999", 413),
        ("/v1/locate", "-1", 411),
        ("/v1/locate", routes.MAX_BODY_BYTES, 403),
        ("/other", routes.MAX_BODY_BYTES, 404),
    ],
)
def test_a_request_is_refused_before_its_body_is_read(local_node, tmp_path, path, size, status):
    (tmp_path / "tenants").write_text('[admin]\ncredentials = ["sixteen characters"]')
    node = local_node(tenants=tmp_path / "tenants")
    with contextlib.closing(http.client.HTTPConnection(*node.http_address, timeout=30)) as client:
        client.request("POST", path, headers={"Content-Length": str(size)})
        assert client.getresponse().status == status


def test_every_list_in_a_request_has_a_bound():
    """Or a frame of short items would take many times its size, and seconds to decode."""

    def unbounded(kind, path):
        if (
            isinstance(kind, msgspec.inspect.CollectionType | msgspec.inspect.DictType)
            and not kind.max_length
        ):
            yield path
        for field in getattr(kind, "fields", ()):
            yield from unbounded(field.type, f"{path}.{field.name}")
        for inner in [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]:
            yield from unbounded(inner, path)
        if hasattr(kind, "item_type"):
            yield from unbounded(kind.item_type, path)

    def find(messages):
        return [
            path for each in messages for path in unbounded(msgspec.inspect.type_info(each), each.__name__)
        ]

    assert find([wire.Hello, wire.Proof, wire.Commit, wire.Return, *session._HANDLERS]) == []
    assert find([wire.Have]) == ["Have.objects"]  # An answer.
