"""What passes between the scheduler and the workers."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvcairn import Space, Ticket
from kvcairn_connectors.gates import Gate
from kvcairn_connectors.vllm.internals.layout.layers import Arrangement, Layer

# For each of vLLM's groups, its block ids from token 0, or for a state its one block. A load skips -1.
Blocks = list[list[int]]

# An engine with nothing else to do waits so long for a load, where vLLM would sleep.
IDLE_SECONDS = 0.005


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    """What a worker tells the scheduler at its start."""

    layers: dict[str, Layer]
    gate: Gate | None


class Rollback(NamedTuple):
    """The state to save is that after this token of the last step, and lies in these blocks, by table."""

    token: int
    blocks: dict[int, int]


class WorkerJob(NamedTuple):
    """One load or save for the workers."""

    ticket: Ticket | None  # Without one, a load is to fail.
    blocks: Blocks
    rollback: Rollback | None = None


@dataclass
class StepJobs(KVConnectorMetadata):
    """What the scheduler sends the workers with a step."""

    registration: tuple[Space, Arrangement] | None = None
    loads: dict[str, WorkerJob] = field(default_factory=dict)  # By request.
    saves: dict[int, WorkerJob] = field(default_factory=dict)
    idle: bool = False  # The engine has nothing to do until a load ends.


@dataclass
class Results(KVConnectorWorkerMetadata):
    """What the workers send back."""

    load_seconds: dict[str, float] = field(default_factory=dict)
    saves: Counter[int] = field(default_factory=Counter)  # How many ranks are done with each one's blocks.

    def aggregate(self, other: Self) -> Self:
        for request, seconds in other.load_seconds.items():
            self.load_seconds[request] = max(seconds, self.load_seconds.get(request, 0))
        self.saves += other.saves
        return self
