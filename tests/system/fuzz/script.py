"""Real exchanges to start from, and a connection that plays one side of them."""

import contextlib
import itertools
import socket
import threading
from collections import defaultdict
from types import SimpleNamespace

import msgspec
import numpy as np

import kvcairn
from kvcairn.protocol import admin_messages, channel, peer_messages
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import Channel
from kvcairn.util.address import Address
from kvcairn_node.config import Config
from kvcairn_node.index import leases, tree
from kvcairn_node.index.eviction import turns
from kvcairn_node.node import Node
from kvcairn_node.server import session
from kvcairn_node.server.requests import storing

SPACE = kvcairn.Space("fuzz@1", kvcairn.Layout(1, 1, 4, "uint8"), 4)
HYBRID = kvcairn.Space("fuzz@2", kvcairn.Layout(1, 1, 4, "uint8", recurrent=True), 4)
TOKENS = list(range(10))
KV, STATE = np.arange(80, dtype=np.uint8).reshape(1, 2, 1, 10, 4), {"ssm": np.arange(3)}
HELLO = [wire.MAGIC, {"type": "Hello", "versions": [wire.VERSION]}]
_AROUND = ("Hello", "Welcome", "Ping", "Pong")


class Script:
    """A socket whose other side says these items: bytes as they are, and anything else as a frame."""

    def __init__(self, items):
        bodies = [
            (item, None) if isinstance(item, bytes) else (b"", msgspec.msgpack.encode(item)) for item in items
        ]
        self._rest = memoryview(b"".join(len(b).to_bytes(4, "little") + b if b else raw for raw, b in bodies))

    def recv_into(self, buffer):
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def send(self, data):
        return len(data)

    def fileno(self):
        return -1

    def getsockname(self):
        return "127.0.0.1", 1

    def _nothing(self, *arguments):
        pass

    getpeername = getsockname
    settimeout = setsockopt = close = __exit__ = _nothing

    def __enter__(self):
        return self


def is_a(item, *kinds):
    return isinstance(item, dict) and item.get("type") in kinds


def count_leases_from_one():
    """So that an exchange fits a fresh node, and a fuzzer can guess them."""
    numbers = itertools.count()
    leases.secrets = storing.secrets = SimpleNamespace(randbits=lambda _: next(numbers))


def start_node(**settings):
    tree._GROWTH, turns._MARK_SLOTS = 32, 1 << 8
    # Bulk bytes then pass through Python.
    channel.tls = SimpleNamespace(SOCKETS=(Script, socket.socket), handle_of=lambda _: 0)
    Channel.has_read_ahead = lambda _: False
    return Node(Config(Address("127.0.0.1", 0), None, 256 << 10, **settings)).start()


def answer(services, items):
    """As a node answers a client. Only a lost connection may end that."""
    with contextlib.suppress(OSError):
        for _ in session.serve(services, Script([*HELLO, *items])):
            pass


def use(cache):
    for space in (SPACE, HYBRID):
        cache.store(space, TOKENS, KV, STATE if space is HYBRID else None).result()
        with cache.match(space, TOKENS, request_id="r") as hit, contextlib.suppress(kvcairn.LoadFailed):
            assert hit.load()[0].tobytes() == KV[..., : hit.length, :].tobytes()
    cache.pin(SPACE, TOKENS, 100)
    cache.unpin(SPACE, TOKENS)
    objects = cache.objects("things")
    objects.put(["a"], [b"value"])
    assert objects.get(["a"])[0] in (None, b"value")
    objects.delete(["a"])


def use_buffers(cache):
    memory, tokens = np.zeros((2, 3, 4, 1, 4), np.uint8), TOKENS[::-1]
    buffers = cache.register(SPACE, [kvcairn.Buffer(memory, "split-kv-first", 4)])
    write = cache.prepare(SPACE, tokens)
    if ticket := write.ticket.result():
        buffers.store(ticket, [0, 1, 2]).wait()
    write.stored.result()
    with cache.match(SPACE, tokens) as hit, contextlib.suppress(kvcairn.LoadFailed):
        if hit.ticket:
            buffers.load(hit.ticket, [0, 1, 2]).wait()
        assert not memory.any()  # After a failed load, the blocks may hold anything.


def administer(cache):
    (peer,) = cache._cluster.peers(30)
    requests = [
        admin_messages.Inspect(),
        admin_messages.Record("r"),
        admin_messages.Recall("r"),
        admin_messages.Drain("watch", ("a:1",)),
    ]
    requests += [
        admin_messages.Trace("default", bytes(16), bytes(16), 1.0),
        admin_messages.Purge((admin_messages.Rule(1.0, "", "fuzz@1", order=1 << 50),)),
        admin_messages.ListRules(),
        admin_messages.Inspect(True),
        admin_messages.Preview(admin_messages.Rule(0)),
        admin_messages.Traces([admin_messages.Trace("default", bytes(16), bytes(16), 1.0)]),
        peer_messages.NodeUsage(
            "peer", True, 2, 1, {"default": 1}, peer_messages.StopReport("a", "b", 1, 1, 1, 1, "c")
        ),
        peer_messages.Hold("none"),
        admin_messages.Keep((admin_messages.Rule(1.0, "default", order=2, kind="delete"),), 1),
    ]
    for request in requests:
        with peer.connection() as connection:
            connection.send(request)
            connection.read(int.from_bytes(connection.read(4), "little"))


def recorded(*uses, **options):
    """What the client and the node said, without their greetings and pings."""
    said, write = defaultdict(list), Channel.write

    def writing(channel, data):
        item = bytes(data).removeprefix(wire.MAGIC)
        if int.from_bytes(item[:4], "little") == len(item) - 4 > 0:
            item = msgspec.msgpack.decode(item[4:])
        if isinstance(item, bytes) or item["type"] not in _AROUND:
            said[threading.current_thread().name == "session"].append(item)
        write(channel, data)

    count_leases_from_one()
    Channel.write = writing
    with start_node() as node, kvcairn.connect(str(node.address), timeout=30, **options) as cache:
        for each in uses:
            each(cache)
    Channel.write = write
    return said[False], said[True]
