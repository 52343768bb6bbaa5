"""Finding and deleting plain objects."""

import contextlib
import time

from kvcairn.model import hashing
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.tree import NONE
from kvcairn_node.server.caller import Caller
from kvcairn_node.tiers.shared import TierFailed

# Any tenant may raise the order, but not to its end.
_LONGEST_STEP = 1 << 36


def find_objects(client: Caller, request: wire.Find) -> None:
    keys = client.keys(request, request.keys)
    objects: list[tuple[int, float] | None] = []
    if not request.redis:
        with client.node.storage.locked() as index:
            tree = index.tree
            objects = [
                None if e == NONE else (tree.size[e], tree.origin[e].time) for e in map(tree.newest, keys)
            ]
    elif tier := client.node.shared_tier:
        with contextlib.suppress(TierFailed):
            objects = [(e.header.size, e.header.origin.time) if e else None for e in tier.objects(keys)]
    redis, order = client.node.redis, client.node.storage.purges.next_order(time.time())
    asked = len(objects) == len(keys) and (not redis or (redis.link.up and client.node.shared_tier))
    client.reply(wire.Have(objects, order, without_redis=not asked))


def take_order(client: Caller, order: int) -> None:
    with client.node.storage.locked() as index:
        if order > index.purges.next_order(time.time()) + _LONGEST_STEP:
            raise Gone("its order is far past any that this node knows")
        index.purges.observe(order)


def delete_objects(client: Caller, request: wire.Delete) -> None:
    node, tenant, now = client.node, client.tenant(request), time.time()
    take_order(client, request.order)
    keys = hashing.split(request.keys)
    node.purging.drop([Rule(now, tenant, order=request.order, kind="delete", key=key) for key in keys])
    node.purging.save()
    if node.shared:
        node.shared.tier.delete(client.keys(request, request.keys))
    if node.redis:
        node.redis.rules.share_unless_busy()
    if node.purging.error:
        raise Gone(f"the delete could not be written to its disk: {node.purging.error}")
    client.reply(wire.Done())
