"""Finding and deleting plain objects."""

import contextlib

from kvcairn import _protocol as wire
from kvcairn_node.index.tree import NONE, PAGE
from kvcairn_node.redis.link import RedisFailed
from kvcairn_node.server.caller import Caller


def find_objects(client: Caller, request: wire.Find) -> None:
    keys = client.keys(request, request.keys)
    objects: list[tuple[int, float] | None] = []
    if not request.redis:
        with client.node.storage.locked() as index:
            tree = index.tree
            objects = [
                None if e == NONE else (tree.size[e], tree.origin[e].time) for e in map(tree.newest, keys)
            ]
    elif client.node.redis:
        with contextlib.suppress(RedisFailed):
            newest = (
                versions[0].header if versions else None for versions, _ in client.node.redis.tier.whole(keys)
            )
            objects = [(header.size, header.origin.time) if header else None for header in newest]
    client.reply(wire.Have(objects))


def delete_objects(client: Caller, request: wire.Delete) -> None:
    storage, keys = client.node.storage, client.keys(request, request.keys)
    with storage.locked() as index:
        for key in keys:
            if (entry := index.tree.newest(key)) != NONE and index.tree.kind[entry] == PAGE:
                index.residency.remove(entry, "deleted")
            index.history.lost(key, "deleted", index.now)  # A copy may be on its way here.
    if client.node.redis:
        client.node.redis.tier.delete(keys)
    storage.wait_until_erased()
    client.reply(wire.Done())
