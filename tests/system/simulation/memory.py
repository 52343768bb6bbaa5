"""Arenas that simulated processes share. Each write there is checked against the room that was given."""

import contextlib
import math
from types import SimpleNamespace

from greenlet import getcurrent

from kvcairn.cluster import peer
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import Channel
from kvcairn.transfer.transports.mapped import Mapped
from kvcairn_node.server.requests import parts
from kvcairn_node.server.sharing import Sharing


class SharedArena:
    file = None

    def __init__(self, arena, process):
        self.address, self.size = arena.address, arena.size
        self._arena, self._process = arena, process  # Its memory outlives the node.

    def in_use(self):
        return contextlib.nullcontext(self._process.alive)

    def close(self, seconds):
        pass


def _is_in_the_arena(message):
    return (isinstance(message, wire.Placed) and message.transport) or (
        isinstance(message, wire.Lent) and any(message.sequences)
    )


def install(run):
    world, shared, rooms = run.world, {}, {}  # Rooms are by the node's end of the sender's connection.
    offer = Sharing.offer
    send, receive, take_parts, store = Channel.send, Channel.receive, parts.receive, Mapped.store

    def listening(sharing):
        sharing._listener = True
        return sharing

    def offering(sharing, storage):
        shared[sharing._name] = SharedArena(storage.arena, getcurrent().process)
        return offer(sharing, storage)

    def sending(channel, message, preamble=b""):
        if isinstance(message, wire.Placed):
            rooms[channel.socket].promised_until = world.now + message.seconds
        send(channel, message, preamble)

    def receiving(channel, *expected, **options):
        if _is_in_the_arena(message := receive(channel, *expected, **options)) and run.traps:
            run.traps.pop()(getcurrent().process, channel.socket)
            world.sleep(0)
        return message

    def taking_parts(client, *rest):
        rooms[client.channel.socket] = room = SimpleNamespace(is_kept=True, promised_until=math.inf)
        try:
            take_parts(client, *rest)
        finally:
            room.is_kept = False

    def storing(transport, *arguments):
        connection = transport.link.connection.socket
        store(transport, *arguments)
        if not (room := rooms[connection.other]).is_kept:
            with world.checking():
                assert world.now <= room.promised_until, "a sender wrote to its room after its time"
                assert world.now >= connection.ended_at + parts._LINGER_SECONDS, "a room was freed too soon"
            # It stood still while its connection broke. Now only the checksums guard what lies there.
            run.damages = True
            run.seen["late write"] += 1

    Sharing.open, Sharing.offer, Sharing.close = listening, offering, lambda _: None
    peer.connect_on_host = lambda *_: None
    peer.SharedArena = lambda: SimpleNamespace(attach=lambda name, *rest: shared[name])
    Channel.send, Channel.receive, parts.receive, Mapped.store = sending, receiving, taking_parts, storing
