"""Store an engine's KV pages and checkpoints in cache nodes, and resume from them at the exact token.

The names in `__all__` are the public API; see docs/reference/python.md.
Each part below imports only those after it.

interfaces/  what the connectors, node, engine, operator and CLI use beyond the public API
cache.py     `connect` and `Cache`, which users call
objects.py   plain objects under opaque keys
watch.py     watching stored sequences, to learn when they move or go
transfer/    loads and stores, and the transports that move their bytes
memory/      an engine's buffers, and where each stored slice lies in them
cluster/     finding nodes, connecting to them, and choosing among them
protocol/    messages, framing and the handshake
model/       layouts, spaces, keys and the page format, with no I/O
util/        small helpers that know nothing of the cache
"""

from kvcairn.cache import Cache, connect
from kvcairn.memory.forms import Buffer
from kvcairn.model.identity import Origin
from kvcairn.model.layout import Group, Layout
from kvcairn.model.space import Space
from kvcairn.model.ticket import LoadFailed, Ticket
from kvcairn.objects import Objects
from kvcairn.transfer.buffers import Buffers, Transfer
from kvcairn.transfer.hit import Hit
from kvcairn.transfer.write import Write

__all__ = [
    "Buffer",
    "Buffers",
    "Cache",
    "Group",
    "Hit",
    "Layout",
    "LoadFailed",
    "Objects",
    "Origin",
    "Space",
    "Ticket",
    "Transfer",
    "Write",
    "connect",
]
