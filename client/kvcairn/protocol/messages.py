"""The messages between a client and a node; docs/internals/formats.md shows the exchanges.

Fields travel by name and unknown ones are ignored, so a field with a default can be added within a version.
Lists of digests travel as one byte string.
"""

from typing import Annotated, Literal, TypeAlias, get_args

import msgspec

from kvcairn.model.identity import MAX_CANDIDATES, MAX_PAGES, Digest, Label, Order, Origin, SpaceInfo, Text
from kvcairn.model.signals import NO_SIGNALS, Signals, Standing

MAGIC = b"KVCN"
VERSION = 2

WANTS_TLS = "the node wants TLS: give the client a CA file"
NO_STRIPE = "no_stripe"  # The code of a refusal after which the connection goes on without one.

MAX_FRAME_BYTES = 16 << 20
MAX_GREETING_BYTES = 4096  # Of a frame from a client that is not known yet.
MAX_RANGES = 1 << 16
MAX_SLICES = 1 << 20
MAX_ENTRY_BYTES = 1 << 40
# Bulk bytes move in batches of at most this, or of one entry.
BATCH_BYTES = 64 << 20
MAX_LANES = 32  # At most STRIPE_LANES of the kernels, which the index must not import through this file.
# So many loads, or so many parts of stores, can share one request.
MAX_TOGETHER = 64
MAX_ANNOUNCED_SPACES = 8
MAX_REPORTED_ORIGINS = 16
MAX_OUTCOMES = 512
MAX_RANKS = 1024
MAX_PIN_SECONDS = 30 * 86400
# The directory lists this many nodes for a key.
HINTED_NODES = 3

# The longest that a node waits for room or for its disk before it answers.
NODE_WAIT_SECONDS = 5.0
# A node closes a connection that has been silent for this long.
IDLE_SECONDS = 60.0
# A transfer that is slower than this has failed.
SLOWEST_BYTES_PER_SECOND = 32e6

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Size: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_ENTRY_BYTES)]
Chain: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16 * (MAX_PAGES + 1))]
Candidates: TypeAlias = Annotated[bytes, msgspec.Meta(max_length=16 * MAX_CANDIDATES)]
PackedRanges: TypeAlias = Annotated[bytes, msgspec.Meta(max_length=16 * MAX_RANGES)]
SliceCount: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_SLICES)]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Time: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
Transports: TypeAlias = Annotated[list[Label], msgspec.Meta(max_length=16)]


# Each origin with the length at which its tokens end, in order.
Origins: TypeAlias = Annotated[list[tuple[Count, Origin]], msgspec.Meta(max_length=MAX_PAGES + 1)]


class EngineInfo(msgspec.Struct):
    """What an engine says of itself in its pings."""

    id: Label
    name: Label
    pod: Label
    version: Label
    level: Label
    why: Text
    spaces: Annotated[list[SpaceInfo], msgspec.Meta(max_length=MAX_ANNOUNCED_SPACES)]
    next_ping_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)]


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    """The base of all messages. A message's class name is its tag on the wire."""


class Scoped(Message, kw_only=True):
    """A request about one tenant's data.

    That is the credential's tenant; only an administrator may name one.
    """

    tenant: Label = ""


class Done(Message):
    """The answer to a request that returns nothing."""


class Refused(Message):
    """A refusal, which may answer any request."""

    why: str
    code: str = ""  # "incompatible" or "unauthorized" at the handshake; "redis" if only that has failed.


# Meeting


class Hello(Message):
    """A client's first message. It has this shape in every version, so any node can say why it refuses."""

    versions: Annotated[list[int], msgspec.Meta(max_length=256)]
    engine: Label = ""


class Challenge(Message):
    """The answer to `Hello` from a node that wants a credential."""

    nonce: bytes


class Proof(Message):
    """The answer to `Challenge`: it proves a credential without sending it."""

    mac: bytes
    fingerprint: Count  # Spares the node trying each.


class Ping(Message):
    """Ask for a node's status."""

    engine: EngineInfo | None = None


class Pong(Message):
    """A node's status."""

    zone: str = ""
    load: float = 0.0
    churn: float = 0.0  # What engines have lately stored, in multiples of its capacity, if it rebalances.
    draining: bool = False
    redis: bool = False  # It can reach Redis.
    listed: str = ""  # The directory's epoch, if all that the node holds is listed there.
    rules: int = 0  # The serial number of its latest purge rule.
    has_kept: bool = False  # Those include all that the operator keeps.
    recording: bool = False
    ping_seconds: Annotated[float, msgspec.Meta(ge=0, le=20)] = 0.0  # With many clients, it asks for fewer.


class Offer(msgspec.Struct, omit_defaults=True):
    """How clients may reach a node's tiers themselves."""

    host_socket: str = ""  # Where a client on the same host can fetch the arena or a ring, for a token.
    arena_token: bytes = b""  # Without it, clients get only rings.
    transports: dict[str, bytes] = {}  # By name: what each needs to reach the node's memory.


class Welcome(Message):
    """The node's last message of the handshake."""

    incarnation: str
    status: Pong
    offer: Offer = msgspec.field(default_factory=Offer)


# Giving a connection a stripe, over which large batches then move


class Widen(Message):
    """Ask for lanes. With `ring_bytes` they are the node's threads, which copy through a shared ring."""

    lanes: Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)]
    chunk_bytes: Annotated[int, msgspec.Meta(ge=4096, le=1 << 20, multiple_of=4096)]
    ring_bytes: Annotated[int, msgspec.Meta(ge=0, le=64 << 20, multiple_of=4096)] = 0


class Widening(Message):
    """The answer to `Widen`. The client fetches the ring, or has each lane `Join`, and says `Widened`."""

    token: bytes
    host: Label = ""  # The node's address on its second NIC.


class Join(Message):
    """Make this connection a lane of another. It is answered with `Done`, and has no further messages."""

    token: Digest
    lane: Count


class Widened(Message):
    """The client has all its lanes, or gives up. Answered with `Done` if the stripe is there."""

    is_whole: bool


# Finding


class Locate(Scoped):
    """Ask the directory about these keys of one space, the most wanted first."""

    space: Digest
    keys: Candidates


class Hint(msgspec.Struct):
    """What the directory lists for one key."""

    position: int  # Of the key in the request.
    nodes: list[str]  # Incarnations.
    in_redis: bool
    tails: list[int]  # Of checkpoints on this page, longest first.


class Located(Message):
    """The answer to `Locate`."""

    epoch: str = ""  # Empty if there is no directory now.
    hints: list[Hint] = []
    timed_out: bool = False  # Redis was too slow.


class Match(Scoped):
    """Ask how much of a chain of keys a node has."""

    chain: Chain
    recurrent: bool
    redis: bool = False  # Look there, and not in the node's own tiers.
    is_use: bool = False  # An engine's lookup, which the node learns from; not a store's or a tool's.
    seconds: Seconds = 1.0  # For looking in Redis. After these, what was found so far is the answer.
    own_pages: Count = 0  # The engine has these itself, so no capacity would gain by them.


class Found(Message):
    """The answer to `Match`."""

    pages: Count = 0
    lengths: list[Count] = []  # Of checkpoints on those pages, longest first. Their tails may differ.
    gone: list[Count] = []  # Of checkpoints that were there.
    shared: bool = False  # Several conversations part at the last page.
    # See `Report.checkpoints`.
    recorded: Annotated[list[Count], msgspec.Meta(max_length=MAX_CANDIDATES)] = []
    timed_out: bool = False  # Redis may have more.


class Acquire(Scoped):
    """Lease the first of `checkpoints` that exists, or else, unless the space is recurrent, the last page."""

    checkpoints: Candidates
    last_page: Digest
    recurrent: bool
    redis_chain: Chain | None = None  # Given for a lease on the Redis tier.
    peek: bool = False  # Only say what would be leased.


class History(msgspec.Struct, frozen=True):
    """A sequence's whole pages, by their number and the version of the last."""

    pages: Count = 0
    version: Annotated[bytes, msgspec.Meta(max_length=16)] = b""


class Leased(Message):
    """The answer to `Acquire`. On a miss, all its fields have their defaults."""

    lease: int = 0
    length: Count = 0
    checkpoint_bytes: Size = 0
    origins: Origins = []
    tier: Label = ""
    other_history: bool = False  # The pages that go further were computed on other bytes.
    history: History = History()
    timed_out: bool = False  # Redis was too slow.


class Report(Scoped):
    """How a lookup ended, for the metrics and for `kvcairn explain`. Not answered."""

    space: SpaceInfo
    request_id: Text
    asked_tokens: Count
    paged_tokens: Count
    reason: Label
    node: Text
    leased: Leased
    unreachable: Annotated[list[Text], msgspec.Meta(max_length=16)]
    wanted: Candidates  # Keys that would have taken the hit further.
    opening: Digest
    # Only for a node that is recording: the prompt's keys, and its checkpoint key for each length named.
    chain: Chain | None = None
    checkpoints: Annotated[dict[Count, Digest], msgspec.Meta(max_length=MAX_CANDIDATES)] = {}
    own_tokens: Count = 0  # The engine's own hit.
    has_outcome: bool = False  # An `Outcome` will bring its tokens, so neither this nor its loads count.


class Loaded(msgspec.Struct, tag=True):
    """One rank has loaded and verified these layers of a lease, from `first_token` on."""

    lease: int
    first_token: Count
    rank: Count
    ranks: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    layers: Annotated[bytes, msgspec.Meta(max_length=512)]  # A bit for each.
    all_layers: Count


# Where a prompt's KV came from. "engine" is for one that loaded nothing, and that the engine mostly had.
Source: TypeAlias = Literal["cache", "engine", "computed"]
SOURCES: tuple[Source, ...] = get_args(Source)
# Why a hit was not loaded.
Declined: TypeAlias = Literal["", "slower", "another_history", "load_failed"]


class Outcome(msgspec.Struct, tag=True, omit_defaults=True):
    """What an engine made of a request."""

    model: Text
    request_id: Text = ""
    prompt_tokens: Count = 0
    own_tokens: Count = 0
    hit_tokens: Count = 0
    loaded_tokens: Count = 0  # On all ranks, beyond its own.
    declined: Declined = ""
    gpu_seconds: Seconds = 0.0  # That computing the loaded tokens would have taken.
    first_token_seconds: Seconds | None = None
    source: Source = "computed"


class Outcomes(Message):
    """Reports of loads and requests. They are sent in the background, and answered with `Done`."""

    news: Annotated[list[Outcome | Loaded], msgspec.Meta(max_length=MAX_OUTCOMES)]


class Prefetch(Scoped):
    """Bring the sequence that ends at `key` into the host tier of a node. Answered with `Stored`."""

    space: SpaceInfo
    key: Digest
    to: Label  # That node's incarnation. This node stands in for one that is not its peer.
    redis_chain: Chain | None = None  # Given for a sequence in the Redis tier.


class Pin(Message):
    """Keep what a lease holds for this long from now. Answered with `Done`."""

    lease: int
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MAX_PIN_SECONDS)]


class Unpin(Scoped):
    """End a pin. Answered with `Stored`, and the length of the one of these that was pinned."""

    keys: Candidates


class Release(Message):
    """End a lease. It is not answered."""

    lease: int


# Loading. Entries count from 0: the pages, then the checkpoint. Ranges are int64 pairs of (offset, length) in
# an entry. An extent table is uint32 pairs of (first extent, count), which the entries take in turn.


class Batch(Message):
    """Some pages, or the checkpoint.

    With no transport their checksums follow, and then their slices. With a stripe only the checksums do.
    """

    keys: bytes
    versions: bytes  # That of the first one's parent, and then theirs.
    entry_bytes: Size
    transport: Label = ""
    extents: bytes = b""
    ranges: PackedRanges = b""  # Given if the extents hold only what was asked for, which then lies here.
    held: bool = False  # The node keeps the bytes in place until a `Done`.


class Borrow(Message):
    """Ask to read whole sequences where they lie. Answered with `Lent`."""

    leases: Annotated[list[int], msgspec.Meta(max_length=MAX_TOGETHER)]
    transports: Transports


class Lent(Message):
    """The answer to `Borrow`.

    For each lease its pages and its checkpoint, or nothing. If any is lent, a `Return` is to follow.
    """

    sequences: list[list[Batch]]


class Return(Message):
    """Tell the node that what it has lent has been read."""

    read_bytes: Annotated[dict[Label, Size], msgspec.Meta(max_length=16)]  # By transport.


class Read(Message):
    """Ask for entries that cannot be borrowed, from `first` to `end`. Answered with batches."""

    lease: int
    first: Count
    end: Count
    entry_bytes: tuple[Size, Size]  # Of a page and of the checkpoint. An entry of another size is damaged.
    ranges: tuple[PackedRanges, PackedRanges]  # Likewise. The last is for the checksums, and may be empty.
    transports: Transports = []


class Discard(Message):
    """This entry failed its checksum. Answered with `Done`."""

    lease: int
    entry: Count


# Storing


class Checkpoint(msgspec.Struct):
    """The checkpoint of a store."""

    key: Digest
    length: Count
    size: Size
    content_hash: Digest = msgspec.field(name="seal")  # Recorded traces have that name.


class Slices(msgspec.Struct, omit_defaults=True):
    """Some slices of each page, or of the checkpoint."""

    numbers: Annotated[bytes, msgspec.Meta(max_length=4 * MAX_SLICES)] = b""  # uint32, ascending.
    ranges: PackedRanges = b""


Part: TypeAlias = tuple[Slices, Slices]  # What one sender has of the pages, and of the checkpoint.


# How a sequence from another node gets its room. A copy, whose sender keeps it too, and a move take only what
# is spare. To displace is to move in the place of sequences that were used longer ago.
Arrival: TypeAlias = Literal["", "copy", "move", "displace"]


class Prepare(Scoped):
    """Open a store. Answered with `Opened` if ranks are to send bytes, and in the end with `Stored`."""

    space: SpaceInfo
    chain: Chain
    page_bytes: Size
    origins: Annotated[Origins, msgspec.Meta(min_length=1)]
    content_hashes: bytes = b""  # Of leading pages that a strict space may hold already.
    checkpoint: Checkpoint | None = None
    earlier: Candidates = b""  # Checkpoints that this sequence would continue, longest first.
    opening: Digest | None = None
    continues: History = History()  # The pages that it was computed on, which need not be sent again.
    slices: tuple[SliceCount, SliceCount] = (0, 0)  # In a page and in the checkpoint.
    # Given if the coordinator is the only rank. It is then answered with `Placed`, as often as needed.
    part: Part | None = None
    transports: Transports = []
    verbatim: bool = (
        False  # The ranges cover the checksums too, and each entry has the content hash that is stated here.
    )
    # The lookup that it grew out of, and what the model added. They help to predict whether it is continued.
    prompt_tokens: Count = 0
    generated: Count = 0
    signals: Signals = NO_SIGNALS
    sent: float = 0.0  # On the clock of `Origin.born`.
    # These come with a hand-over, and count only from an administrator.
    hits: Count = 0
    idle_seconds: Annotated[float, msgspec.Meta(ge=0, le=1e10)] | None = None
    pinned_seconds: Annotated[float, msgspec.Meta(ge=0, le=MAX_PIN_SECONDS)] = 0.0
    arrival: Arrival = ""
    superseded: bool = False  # Its conversation has moved on.
    standing: Standing | None = None


class Opened(Message):
    """The node has room for these entries, for so long."""

    write: int
    first: Count
    end: Count
    seconds: Seconds


class Parts(Message):
    """A rank's parts of these writes. Answered with `Placed`, and its `Commit` with `Done`."""

    parts: Annotated[list[tuple[int, Part]], msgspec.Meta(max_length=MAX_TOGETHER)]
    transports: Transports = []


class Place(msgspec.Struct, omit_defaults=True):
    """The room for a part's entries."""

    first: Count = 0
    end: Count = 0
    extents: tuple[bytes, bytes] = (b"", b"")  # Of the pages and of the checkpoint, if there is a transport.
    refused: Text = ""  # Why it has none.


class Placed(Message):
    """The room for some parts.

    The client moves its bytes, on this connection if there is no transport, and sends a `Commit`.
    """

    places: list[Place]
    transport: Label = ""
    seconds: Seconds = 0.0  # After these, counted from its last message, it must not write there.


class Commit(Message):
    """End the parts that were placed.

    Each part's checksums follow, as uint32: its pages', and then its checkpoint's.
    """


class Stored(Message):
    """How a store ended."""

    length: Count
    cut: str = ""  # Why that is less than was offered.
    history: History | None = None
    displaced: Count = 0  # Sequences that were given up for it.
    is_copy: bool = False  # The node holds it only for another.


# Plain objects


class Find(Scoped):
    """Ask for the sizes of some objects."""

    keys: Candidates
    redis: bool = False


class Have(Message):
    """The answer to `Find`."""

    objects: list[tuple[Size, float] | None]  # Each one's stored size, and when it was put.
    next_order: Order = 0
    without_redis: bool = False  # It has a Redis, which may hold copies and cannot be asked now.


class Delete(Scoped):
    """Delete what was put before `order`, the greatest `Have.next_order`. Answered with `Done`."""

    keys: Candidates
    order: Order
