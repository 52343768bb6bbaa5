"""The messages between a client and a node; docs/formats.md shows the exchanges.

Fields travel by name and unknown ones are ignored, so a field with a default can be added within a version.
Lists of digests travel as one byte string.
"""

from typing import Annotated, TypeAlias

import msgspec

MAGIC = b"KVCN"
VERSIONS = (1,)

MAX_FRAME_BYTES = 16 << 20
MAX_PAGES = 1 << 18
MAX_CANDIDATES = 512
MAX_ENTRY_BYTES = 1 << 40
# Bulk bytes move in batches of at most this, or of one entry.
BATCH_BYTES = 64 << 20
ORIGIN_TEXT_BYTES = 64

# The longest that a node waits for room or for its disk before it answers.
NODE_WAIT_SECONDS = 5.0
# A node closes a connection that has been silent for this long.
IDLE_SECONDS = 60.0
# A transfer that is slower than this has failed.
SLOWEST_BYTES_PER_SECOND = 32e6

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Size: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_ENTRY_BYTES)]
Digest: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
Chain: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16 * (MAX_PAGES + 1))]
Candidates: TypeAlias = Annotated[bytes, msgspec.Meta(max_length=16 * MAX_CANDIDATES)]
Label: TypeAlias = Annotated[str, msgspec.Meta(max_length=ORIGIN_TEXT_BYTES)]


def label(text: str) -> str:
    """As much of `text` as an origin keeps."""
    return text.encode(errors="replace")[:ORIGIN_TEXT_BYTES].decode(errors="ignore")


class Origin(msgspec.Struct, frozen=True, gc=False):
    """Who computed some tokens, and when (seconds since the epoch)."""

    run: Label
    engine: Label
    pod: Label
    time: float


# Each origin with the length at which its tokens end, in order.
Origins: TypeAlias = list[tuple[Count, Origin]]


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    pass


class Hello(Message):
    versions: list[int]
    engine: Label = ""


class Welcome(Message):
    version: int
    incarnation: str
    arena_socket: str = ""  # Where a client on the same host can ask for the arena.


class Refused(Message):
    """May answer any request."""

    why: str


class Match(Message):
    chain: Chain
    recurrent: bool


class Found(Message):
    pages: Count
    lengths: list[Count]  # Of checkpoints on those pages, longest first. Their tails may be of other tokens.


class Acquire(Message):
    """Lease the first of `checkpoints` that exists, or else `page`."""

    checkpoints: Candidates
    page: Digest | None
    asked_tokens: Count
    paged_tokens: Count


class Leased(Message):
    """All defaults on a miss."""

    lease: int = 0
    length: Count = 0
    checkpoint_bytes: Size = 0
    origins: Origins = []


class Read(Message):
    """Answered with batches, from entry `first` to the end. Entries are the pages, then the checkpoint."""

    lease: int
    first: Count
    shared: bool


class Batch(Message):
    """Pages, or the checkpoint. Their bytes follow, or lie at `spans` in the arena until a `Done`."""

    keys: bytes
    versions: bytes
    spans: bytes = b""


class Done(Message):
    pass


class Discard(Message):
    """This entry failed its checksum. Answered with `Done`."""

    lease: int
    entry: Count


class Release(Message):
    """Not answered."""

    lease: int


class Checkpoint(msgspec.Struct):
    key: Digest
    length: Count
    size: Size
    seal: Digest


class Prepare(Message):
    chain: Chain
    page_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
    page_bytes: Size
    strict: bool
    recurrent: bool
    seals: bytes  # Of leading pages that a strict space may hold already.
    checkpoint: Checkpoint | None
    earlier: Candidates  # Checkpoints that this sequence would continue, longest first.
    origins: Annotated[Origins, msgspec.Meta(min_length=1)]


class Send(Message):
    """The node has room for these entries: their bytes and a `Publish` are to follow."""

    first: Count
    count: Count


class Publish(Message):
    seals: bytes


class Stored(Message):
    length: Count
    cut: str = ""  # Why that is less than was offered.


Request: TypeAlias = Hello | Match | Acquire | Read | Done | Discard | Release | Prepare | Publish
Reply: TypeAlias = Welcome | Refused | Found | Leased | Batch | Done | Send | Stored


def hit_reason(length: int, asked_tokens: int, paged_tokens: int) -> str:
    """Why a hit goes no further."""
    if length == asked_tokens:
        return "complete"
    return "no_state" if paged_tokens > length else "not_stored"
