"""What the threads between the tiers share."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from kvcairn_node.index.index import Index
from kvcairn_node.observe.metrics import NodeMetrics


@dataclass(frozen=True)
class MoverContext:
    """The index with its lock, as `Storage` lends them to those threads."""

    index: Index
    lock: threading.Lock
    locked: Callable[[], AbstractContextManager[Index]]
    arrivals: dict[int, threading.Event]  # For each entry on its way into the host tier.
    metrics: NodeMetrics
