"""Connections between simulated processes, and the kernels' moves on them."""

import itertools
import math
import socket
from collections import deque
from types import SimpleNamespace

import redis.connection
from greenlet import getcurrent

from kvcairn.protocol import channel, dialer
from kvcairn_kernels import _native, mover
from kvcairn_node.server import listener
from kvcairn_node.server.requests import loading, storing
from kvcairn_node.tiers.host import Arena

BUFFER_BYTES = 8192


class Socket:
    world, listening, connected, numbered = None, {}, [], {}
    _numbers = itertools.count(1 << 20)

    def __init__(self, *kind):
        self.incoming, self.waiting_bytes = deque(), 0
        self.ended_at = math.inf  # From then on nothing more comes.
        self._number = next(self._numbers)
        self.numbered[self._number] = self
        self.other, self._closed, self._timeout = None, False, math.inf
        self._own(getcurrent().process)

    @property
    def ended(self):
        return self.ended_at < math.inf

    def _own(self, process):
        self._process = process
        process.on_exit.append(self.shutdown)

    def _wait(self, ready):
        self.world.do_io()
        if not (ready() or self.world.wait(ready, self._timeout)):
            raise TimeoutError("timed out")

    def is_readable(self):
        return bool(self.incoming or self.ended)

    def bind(self, address):
        self._address = address

    def listen(self, backlog):
        self.listening[self._address[1]] = self

    def accept(self):
        self.world.do_io()
        if self.ended or not self.incoming:
            raise OSError("closed")
        return self.incoming.popleft(), None

    def connect(self, address):
        self.world.do_io()
        listener = self.listening.get(address[1])
        if not listener or listener.ended:
            raise ConnectionRefusedError("refused")
        self.other = far = Socket()
        far._own(listener._process)
        far.other, far._address, self._address = self, address, address
        listener.incoming.append(far)
        self.connected.append(self)

    def send(self, data, copy=True):
        other = self.other
        self._wait(lambda: self.ended or other.waiting_bytes < BUFFER_BYTES)
        if self.ended:
            raise BrokenPipeError("the other side has gone")
        piece = data[: BUFFER_BYTES - other.waiting_bytes]
        other.incoming.append(memoryview(bytes(piece)) if copy else piece)
        other.waiting_bytes += len(piece)
        return len(piece)

    def recv_into(self, buffer):
        self._wait(self.is_readable)
        if not self.incoming:
            return 0
        piece = self.incoming.popleft()
        if len(piece) > len(buffer):
            self.incoming.appendleft(piece[len(buffer) :])
        size = min(len(piece), len(buffer))
        buffer[:size] = piece[:size]
        self.waiting_bytes -= size
        return size

    def shutdown(self, how=None):
        for end in filter(None, (self, self.other)):
            end.ended_at = min(end.ended_at, self.world.now)

    def close(self):
        if not self._closed:
            self._closed = True
            self.shutdown()
            if self.other:  # What was lent may be freed now, and no seed decides what it would then hold.
                waiting = self.other.incoming
                self.other.incoming = deque(memoryview(bytes(p)) if p.obj is None else p for p in waiting)

    def settimeout(self, seconds):
        self._timeout = seconds

    def setsockopt(self, *option):
        pass

    def getsockname(self):
        return self._address

    getpeername = getsockname

    def fileno(self):
        return self._number

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Poll:
    """An epoll set, in which each socket fires once, and a bell for as long as it rings."""

    ringing, bells = set(), itertools.count(1 << 30)

    def __init__(self):
        self._armed = {}

    def register(self, descriptor, events):
        if descriptor in Socket.numbered:
            self._armed[descriptor] = Socket.numbered[descriptor]
        else:
            self._bell = descriptor

    modify = register

    def _ready(self):
        sockets = [descriptor for descriptor, watched in self._armed.items() if watched.is_readable()]
        return sockets + [self._bell] * (self._bell in self.ringing)

    def poll(self, seconds, most):
        ready = Socket.world.wait(self._ready, seconds)
        for descriptor in ready:
            self._armed.pop(descriptor, None)
        return [(descriptor, 0) for descriptor in Socket.world.random.sample(ready, len(ready))]

    def close(self):
        pass


def _move_on(connection, view, until, sends, copy=True):
    while view:
        if until <= Socket.world.now:
            raise TimeoutError("timed out")
        connection.settimeout(until - Socket.world.now)
        moved = connection.send(view, copy) if sends else connection.recv_into(view)
        if not moved:
            raise ConnectionResetError("the other side closed the connection")
        view = view[moved:]


def _move(pieces, packed, gather, staging, gpu):
    """The real kernels, with our sockets and our clock."""
    world = Socket.world
    until, staged = world.now + packed.seconds, range(staging.ctypes.data, staging.ctypes.data + staging.size)

    def call(address, size):
        copy = not packed.lend or address in staged
        _move_on(Socket.numbered[packed.fd], mover.view_of(address, size), until, gather, copy)

    if packed.spans is not None and until < math.inf:  # Much can happen while it works in an arena.
        world.do_io()
        if until <= world.now:
            raise TimeoutError("timed out")
    simulated = packed._replace(
        seconds=math.inf, watched=-1, fd=-1, call=call if packed.fd >= 0 else packed.call
    )
    return _native.move(pieces, simulated, gather, staging, gpu)


def install(world):
    redis.connection.socket = SimpleNamespace(**vars(socket))  # Redis is real.
    Socket.world, socket.socket = world, Socket
    listener.select, listener.hang_up = SimpleNamespace(epoll=Poll, EPOLLIN=1), Socket.shutdown
    listener.os = SimpleNamespace(
        eventfd=lambda _: next(Poll.bells),
        eventfd_write=lambda bell, _: Poll.ringing.add(bell),
        eventfd_read=Poll.ringing.remove,
        close=Poll.ringing.discard,
    )
    dialer.has_input = storing.has_input = lambda fd: Socket.numbered[fd].is_readable()
    arenas, start = {}, Arena.__init__

    def note(arena, *memory):
        start(arena, *memory)
        arenas[arena.file] = arena

    def send_file(fd, file, spans, seconds):
        until = world.now + seconds
        for view in arenas[file].views(spans):
            _move_on(Socket.numbered[fd], view, until, sends=True, copy=False)

    Arena.__init__, channel.send_file = note, send_file
    mover._native = SimpleNamespace(**vars(_native) | {"move": _move})
    loading._UNCOPIED_BATCH_BYTES, loading._UNCOPIED_SPAN_BYTES = 16 << 10, 0
