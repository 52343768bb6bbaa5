"""What an engine knows about a conversation's future, which helps a node to choose what to evict."""

import numbers
from collections.abc import Sequence
from typing import Annotated

import msgspec

from kvcairn.model import hashing

MAX_FINISH_CHARS = 64
MAX_KEEP_SECONDS = 86400.0


class Signals(msgspec.Struct, frozen=True, omit_defaults=True):
    """The signals of one store. None of them changes what a lookup may find."""

    finish: Annotated[str, msgspec.Meta(max_length=MAX_FINISH_CHARS)] = ""  # Empty while the request runs.
    session: Annotated[bytes, msgspec.Meta(max_length=hashing.DIGEST_BYTES)] = b""  # A digest of its id.
    # For how long its client expects to come back. With 0, this is the conversation's last turn.
    keep_seconds: Annotated[float, msgspec.Meta(ge=0, le=MAX_KEEP_SECONDS)] | None = None
    running: bool = False  # Nobody waits for this store, and the request's last one will offer it again.


NO_SIGNALS = Signals()


def session_digest(session: str) -> bytes:
    if not isinstance(session, str) or not session:
        raise ValueError(f"a session must be some text, not {session!r:.80}")
    return hashing.digest(b"session " + session.encode(errors="surrogatepass"))


def stop_after(reply: Sequence[int]) -> str:
    """The finish of a reply that stopped by itself, for an engine that does not parse tool calls.

    A model ends a tool call with a stop token of its own, or with a closing token before the usual one. So
    one byte of a hash of the last two tokens tells the endings apart, and a node learns what each means.
    """
    return f"stop:{hashing.digest(repr([int(token) for token in reply[-2:]]).encode())[0]:02x}"


def signals_of(
    finish: str | None, session: str | None, keep_seconds: float | None, running: bool = False
) -> Signals:
    """Check what a caller has given. None and empty text stand for what it does not know."""
    if finish is not None and not (
        isinstance(finish, str) and finish.isascii() and len(finish) <= MAX_FINISH_CHARS
    ):
        raise ValueError(
            f"finish must be up to {MAX_FINISH_CHARS} ASCII characters, such as 'stop', not {finish!r:.80}"
        )
    if keep_seconds is not None:
        is_number = isinstance(keep_seconds, numbers.Real) and not isinstance(keep_seconds, bool)
        if not (is_number and keep_seconds >= 0):
            raise ValueError(f"keep_seconds must be a number from 0 up, not {keep_seconds!r:.80}")
        keep_seconds = float(min(keep_seconds, MAX_KEEP_SECONDS))
    if running and finish:
        raise ValueError(f"a request that is running has no finish yet, but {finish!r} was given")
    digest = b"" if session is None or session == "" else session_digest(session)
    return Signals(str(finish or ""), digest, keep_seconds, bool(running))


class Standing(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a node knows of a conversation, for the node that it moves to. A trait takes one byte."""

    turns: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] = 0
    traits: Annotated[bytes, msgspec.Meta(max_length=64)] = b""
    finish_traits: Annotated[bytes, msgspec.Meta(max_length=64)] = b""
    paces: Annotated[bytes, msgspec.Meta(max_length=256)] = b""
