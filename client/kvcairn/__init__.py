"""Store an engine's KV pages and checkpoints in cache nodes, and resume from them at the exact token.

The names below are the whole public API; see docs/python.md.
"""

from kvcairn.cache import Cache, connect
from kvcairn.memory.forms import Buffer
from kvcairn.model.identity import Origin
from kvcairn.model.layout import Group, Layout
from kvcairn.model.space import Space
from kvcairn.objects import Objects
from kvcairn.transfer.buffers import Buffers, Transfer
from kvcairn.transfer.hit import Hit
from kvcairn.transfer.ticket import LoadFailed, Ticket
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
