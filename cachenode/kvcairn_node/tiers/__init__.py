"""The tiers, which hold the bytes. The index says what goes where.

device.py  GPU memory
host.py    the arena: host memory that clients on this host may map
disk/      a file of extents, with its headers and metadata log
shared.py  the interface of a tier outside the node, which all nodes use
redis/     the shared tier in Redis
"""

from kvcairn_node.tiers.redis.tier import RedisTier
from kvcairn_node.tiers.shared import SharedTier

# A node uses the first of these that opens.
SHARED_TIERS: tuple[type[SharedTier], ...] = (RedisTier,)
