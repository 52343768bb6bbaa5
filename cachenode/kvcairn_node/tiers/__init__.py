"""The tiers, which hold the bytes. The index says what goes where.

device.py    GPU memory
host.py      the arena: host memory that clients on this host may map
locality.py  keeping that on the NUMA node of the GPU
disk/        a file of extents, with its headers and metadata log
shared.py    the interface of a tier outside the node, which all nodes use
descent.py   which of its entries were computed on purged ones
layered.py   several shared tiers as one
redis/       the shared tier in Redis
s3/          the shared tier in an S3 bucket
"""

from kvcairn_node.tiers.redis.tier import RedisTier
from kvcairn_node.tiers.s3.tier import S3Tier
from kvcairn_node.tiers.shared import SharedTier

# A node uses each of these that opens. The fastest comes first.
SHARED_TIERS: tuple[type[SharedTier], ...] = (RedisTier, S3Tier)
