"""The messages with which nodes share their room, and with which the operator times that."""

from typing import Annotated, Literal

import msgspec

from kvcairn.model.identity import Label, Text
from kvcairn.protocol.messages import Count, Message

Bytes = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
# While it has a choice, a hand-over leaves this part of each peer for what engines store meanwhile.
HEADROOM = 0.1


class StopReport(msgspec.Struct, frozen=True):
    """What became of the sequences of a node that has stopped."""

    name: Label
    incarnation: Label
    on_disk: Count
    moved: Count
    copied: Count  # Of those on its disk, to be served while it is away.
    lost: Count  # Its own, and those that peers gave up for more recent ones.
    why: Text


class NodeUsage(Message):
    """What a node tells a peer about itself. Answered with the peer's."""

    incarnation: Label
    takes_writes: bool
    capacity_bytes: Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]
    spare_bytes: Bytes  # What it can take without evicting anything.
    # With quotas for the whole cache: what each tenant has here, and on no other node.
    tenants: Annotated[dict[Label, Bytes], msgspec.Meta(max_length=1 << 16)] = msgspec.field(
        default_factory=dict
    )
    stop_report: StopReport | None = None
    # What its eviction policy has learnt, when it starts and when it hands over. The answer has the peer's.
    learnt: Annotated[bytes, msgspec.Meta(max_length=1 << 20)] = b""

    @property
    def fill(self) -> float:
        return 1 - self.spare_bytes / self.capacity_bytes


class Hold(Message):
    """From the operator, again and again while nodes come and go: do not rebalance. Answered with `Done`."""

    room: Literal["", "coming", "none"] = ""  # For a node whose hand-over waits for it.


class BalanceState(msgspec.Struct):
    """A node's spare room, and whether it is rebalancing."""

    spare_bytes: int = 0
    copies: int = 0  # Sequences that another node has, or will have again after its restart.
    busy: bool = False  # It is rebalancing, or has copies to look after.
    stop_reports: list[StopReport] = []  # Of peers, lately.
