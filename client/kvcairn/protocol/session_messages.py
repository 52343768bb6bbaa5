"""The messages with which a client says that a conversation has ended."""

from kvcairn.model.identity import Digest
from kvcairn.protocol.messages import Count, Message, Scoped


class EndSession(Scoped):
    """Evict first what only this session has stored. Answered with `SessionEnded`."""

    session: Digest


class SessionEnded(Message):
    """The answer to `EndSession`."""

    tokens: Count = 0  # Those that now go first.
