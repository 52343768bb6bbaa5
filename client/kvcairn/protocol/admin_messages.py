"""The protocol's administrative messages. A node with credentials takes them from an administrator only."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeAlias

import msgspec

from kvcairn.model.identity import Digest, Label, Order, SpaceInfo, Text
from kvcairn.model.signals import NO_SIGNALS, Signals
from kvcairn.protocol.messages import (
    Candidates,
    Chain,
    Checkpoint,
    Count,
    Declined,
    EngineInfo,
    Message,
    Report,
    Size,
    Time,
)
from kvcairn.protocol.peer_messages import BalanceState
from kvcairn.protocol.savings import Savings, merged

# The multiples of a cache's capacity for which its hit rate is estimated.
CAPACITIES = (0.5, 1, 2, 4)
RULES_AT_ONCE = 1024
NO_ROOM = "no other node has room"
TRACES_AT_ONCE = 256


class Rule(msgspec.Struct, frozen=True, omit_defaults=True):
    """A purge or a delete. What matches every field that is given, and has a lower order, is gone for good.

    A delete is of one object, or with no key of all a tenant's. The other kinds remove
    nothing: they say which credentials a tenant has, and which it had when it left the tenants file.
    """

    time: Time  # It orders only rules of format 1, which have no `order`, and the entries of their day.
    tenant: Label = ""
    model: Text = ""  # With its revision, or without for all revisions.
    origin: Label = ""  # A run, an engine or a pod.
    order: Order = 0
    kind: Literal["purge", "delete", "tenant", "departure"] = "purge"
    key: Annotated[bytes, msgspec.Meta(max_length=16)] = b""
    credentials: Annotated[tuple[int, ...], msgspec.Meta(max_length=4096)] = ()  # A checksum of each.
    replaces: Order = 0  # Of a delete without a key: a checksum of the deletes that it ends.


SomeRules: TypeAlias = Annotated[tuple[Rule, ...], msgspec.Meta(max_length=RULES_AT_ONCE)]


class Purge(Message):
    """Adopt these rules."""

    rules: SomeRules = ()
    persist: bool = False  # And have Redis keep them through its own restart or failover.


class Purged(Message):
    """The answer to `Purge`."""

    entries: int = 0
    redis_entries: int = 0
    warning: str = ""
    oldest: Order = 0  # No entry is left, here or in Redis, with a lower order.


class Preview(Message):
    """Ask what this rule would remove from the node, or else from Redis."""

    rule: Rule
    redis: bool = False


class Amount(msgspec.Struct):
    """A number of entries, and their bytes."""

    entries: int = 0
    bytes: int = 0

    def add(self, size: int, entries: int = 1) -> None:
        self.entries += entries
        self.bytes += size


class Previewed(Message):
    """The answer to `Preview`."""

    entries: int = 0  # Each once, in however many tiers it is.
    tiers: dict[str, Amount] = msgspec.field(default_factory=dict)
    models: list[str] = msgspec.field(default_factory=list)  # All that Redis has, if that was asked.


class ListRules(Message):
    """Ask for the rules after a serial number, which counts a node's rules as it learns them."""

    after: int = 0
    purges_only: bool = False


class Rules(Message):
    """The answer to `ListRules`."""

    rules: list[Rule]
    serial: int  # Where to go on, until it stays the same.


class Keep(Message):
    """From the operator: adopt these rules. Answered with `Done`.

    Its last message has `serial`: the node has all its rules now, and it keeps the node's up to that one.
    """

    rules: SomeRules = ()
    serial: int | None = None


class RulesState(msgspec.Struct):
    """The state of a node's purge and delete rules."""

    purges: int = 0
    deletes: int = 0
    serial: int = 0
    next_order: Order = 0
    error: str = ""  # Why some are not on the disk.
    operator_keeps: bool = False
    kept: int | None = None  # From the last `Keep`.
    awaits_operator: bool = False


class Drain(Message):
    """Start, cancel or watch a drain.

    Answered with `Progress` at once; the work goes on in the background.
    """

    action: Literal["hand-over", "flush", "cancel", "watch"]
    # Besides those that the node knows.
    peers: Annotated[tuple[Text, ...], msgspec.Meta(max_length=4096)] = ()


class Progress(Message):
    """How far a drain has come."""

    state: Literal["serving", "draining", "drained"] = "serving"
    sequences: int = 0
    moved: int = 0  # Saved in any way.
    on_disk: int = 0  # Of those, by a flush.
    copied: int = 0  # Of those, to peers as well.
    failed: int = 0
    displaced: int = 0  # Older sequences that peers gave up.
    stopping: bool = False  # It has had SIGTERM.
    lacks_room: bool = False  # It has had to wait for a surge node.
    sent_bytes: int = 0
    why: str = ""  # Of the last failure.

    @property
    def is_final(self) -> bool:
        """Whether the drain is over for good. A drain that found no peer to ask is worth another try."""
        return self.state == "drained" and bool(self.moved or not self.failed or self.why == NO_ROOM)


class Inspect(Message):
    """Ask for a node's `NodeState`."""

    models: bool = False  # Count their bytes, which reads the whole index.


class Probe(Message):
    """Have the node store and load a page of its own, as for /readyz. Answered with `Done`."""


class Usage(msgspec.Struct):
    """How full a tier is, or how much a tenant holds."""

    used_bytes: int
    capacity_bytes: int | None
    pinned_bytes: int = 0
    held: dict[str, int] = {}  # A tenant's connections, leases and so on.


class ModelUsage(msgspec.Struct):
    """The bytes that a node holds of one tenant's model."""

    tenant: str
    model: str
    used_bytes: int


class TenantSpace(msgspec.Struct):
    """A space, with its tenant."""

    tenant: str
    space: SpaceInfo


class TenantEngine(msgspec.Struct):
    """A connected engine, with its tenant."""

    tenant: str
    engine: EngineInfo


class RedisState(msgspec.Struct):
    """The state of a node's connection to Redis."""

    url: str  # Without its password.
    up: bool
    error: str
    listed: bool
    queued: int
    eviction_policy: str  # Empty if it is not known.
    lacks_shares: bool  # It has tenants, and cannot find out how much Redis holds.


class S3State(msgspec.Struct):
    """The state of the S3 tier, as one node sees it."""

    url: str
    up: bool
    error: str
    queued: int
    usage: Usage  # By all nodes.


class NodeState(Message):
    """All that a node reports of itself, for the CLI and the operator."""

    incarnation: str
    version: str
    time: float
    uptime_seconds: float
    zone: str
    progress: Progress
    tiers: dict[str, Usage]
    disk_healthy: bool
    pages: int
    checkpoints: int
    leases: int
    counters: dict[str, float]
    errors: dict[str, float]
    tenants: dict[str, Usage]
    engines: list[TenantEngine]
    spaces: list[TenantSpace]
    peers: list[str]  # As they were given to the node.
    unreachable_peers: list[str]
    reached_peers: list[str]  # By incarnation.
    redis: RedisState | None
    rules: RulesState
    credentials: bool
    tls: bool
    loopback_only: bool
    # Those in prompts, and then those loaded at each of `CAPACITIES`.
    recent_tokens: list[float]
    tenant_names: tuple[str, ...]  # The tenants that it lets in.
    tenants_digest: str  # SHA-256 of the tenants file that is in force.
    balance: BalanceState
    refused_files: tuple[str, ...]  # Why a file that has changed is not in use.
    limits_met: tuple[str, ...]  # Lately.
    savings: list[Savings]
    models: list[ModelUsage] = msgspec.field(default_factory=list)  # Only if they were asked for.
    read_only: bool = False  # The asker's credential is.
    s3: S3State | None = None


def savings_by_model(states: Iterable[NodeState]) -> list[Savings]:
    return merged(part for state in states for part in state.savings)


def savings_of(states: Iterable[NodeState]) -> Savings:
    """The savings of these nodes together, in the last `WINDOW_MINUTES`."""
    total = Savings()
    for part in savings_by_model(states):
        total.add(part)
    return total


def hit_rates(states: Iterable[NodeState]) -> dict[float, float]:
    """The recent hit rate of these nodes together, at each of `CAPACITIES`. Empty before any lookup."""
    counts = [state.recent_tokens for state in states]
    return rates_of([sum(column) for column in zip(*counts, strict=False)] or [0])


def rates_of(recent_tokens: list[float]) -> dict[float, float]:
    asked, *hits = recent_tokens
    pairs = zip(CAPACITIES, hits, strict=False) if asked > 0 else ()
    return {times: min(1.0, max(0.0, hit / asked)) for times, hit in pairs}


class Measure(Message):
    """Ask for a node's metrics."""


class Measured(Message):
    """The answer to `Measure`."""

    metrics: str  # As /metrics gives them.


class _Use(msgspec.Struct, tag_field="event", omit_defaults=True):
    """A line of a recorded trace; docs/internals/formats.md describes it."""

    time: float
    tenant: Label
    chain: Chain
    page_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
    recurrent: bool


class Asked(_Use, tag="lookup"):
    """A lookup in a recorded trace."""

    length: Count
    checkpoints: dict[Count, Digest] = {}


class Wrote(_Use, tag="store"):
    """A store in a recorded trace."""

    page_bytes: Size
    checkpoint: Checkpoint | None = None
    earlier: Candidates = b""
    prompt_tokens: Count = 0
    generated: Count = 0
    signals: Signals = NO_SIGNALS


class Ended(msgspec.Struct, tag_field="event", tag="end"):
    """The end of a session in a recorded trace."""

    time: float
    tenant: Label
    session: Digest


class Record(Message):
    """Fetch the uses since the last such request. A node records for as long as these keep coming."""

    recorder: Text = ""  # Who asks. A node serves one at a time.


class Recorded(Message):
    """The answer to `Record`."""

    uses: list[Asked | Wrote | Ended]
    dropped: int = 0


class Recall(Message):
    """Ask for the recent lookups with this request id, or without one the latest misses."""

    request_id: Text | None = None


class PastLookup(msgspec.Struct):
    """A recent lookup, and what became of it."""

    time: float
    tenant: str
    engine: str
    report: Report
    cause: str = ""  # Of a miss, once it has been found.
    loaded_tokens: int = 0
    declined: Declined = ""


class Recalled(Message):
    """The answer to `Recall`."""

    lookups: list[PastLookup]


class Trace(Message):
    """Ask what became of these keys before `time`, and in which spaces prompts with this opening are."""

    tenant: Label
    keys: Candidates
    opening: Digest
    time: float


def trace_of(past: PastLookup) -> Trace:
    return Trace(past.tenant, past.report.wanted, past.report.opening, past.time)


class Traces(Message):
    """Several `Trace` requests from a peer. The spaces in the answer have no fields."""

    traces: Annotated[list[Trace], msgspec.Meta(max_length=TRACES_AT_ONCE)]


class Loss(msgspec.Struct):
    """Why and when an entry left a node."""

    cause: str  # "evicted", "purged", "expired" or "damaged"
    time: float


class Traced(Message):
    """The answer to `Trace`."""

    losses: list[Loss]
    spaces: list[SpaceInfo]


class AllTraced(Message):
    """The answer to `Traces`."""

    traced: list[Traced]
