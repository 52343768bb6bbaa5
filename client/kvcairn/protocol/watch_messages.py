"""The messages with which a client watches what it has stored."""

from typing import Annotated

import msgspec

from kvcairn.model.identity import Label
from kvcairn.protocol.messages import Message, Scoped

MAX_POLLED = 1024


class Poll(Scoped):
    """Ask where some pages and checkpoints are. It counts as no use of them."""

    keys: Annotated[bytes, msgspec.Meta(max_length=16 * MAX_POLLED)]


class Polled(Message):
    """The answer to `Poll`: each one's tier, or "" if the node lacks it."""

    tiers: list[Label]
