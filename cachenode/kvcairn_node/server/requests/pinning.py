"""What clients say about keeping: pins, and the end of a session."""

import time

from kvcairn.protocol import messages as wire
from kvcairn.protocol.session_messages import EndSession, SessionEnded
from kvcairn_node.index.leases import Gone
from kvcairn_node.server.caller import Caller


def pin(client: Caller, request: wire.Pin) -> None:
    storage = client.node.storage
    with storage.locked() as index:
        if client.node.shared and request.lease in client.node.shared.leases:
            raise Gone("it is only in Redis, which may evict it: store it again first")
        if client.node.handover.draining:
            raise Gone("its node is draining")
        entry = index.renew(client.lease_owner, request.lease, time.monotonic())[-1]
        generation = index.tree.generation[entry]
        index.pins.check_room(entry)
        index.pins.pin(entry, time.monotonic() + request.seconds)
    storage.save_pin(entry, generation)
    client.reply(wire.Done())


def unpin(client: Caller, request: wire.Unpin) -> None:
    storage, keys, length = client.node.storage, client.keys(request, request.keys), 0
    with storage.locked() as index:
        ends = [
            (entry, index.tree.generation[entry])
            for key in keys
            for entry in index.tree.versions(key)
            if entry in index.pins.until
        ]
        for entry, _ in ends:
            length = index.tree.length[entry]
            index.pins.unpin(entry)
    for end in ends:
        storage.save_pin(*end)
    client.reply(wire.Stored(length))


def end_session(client: Caller, request: EndSession) -> None:
    tokens = 0
    while True:
        with client.node.storage.locked() as index:
            if not (entries := index.end_session(client.tenant(request), request.session)):
                break
            tokens += index.tokens_in(entries)
        time.sleep(0)  # Python's locks are not fair.
    client.node.recorder.ended(client.tenant(request), request.session)
    client.reply(SessionEnded(min(tokens, 0xFFFFFFFF)))
