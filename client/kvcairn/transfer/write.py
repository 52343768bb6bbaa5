"""The coordinator's side of a store by several ranks: it opens the write, and holds it open."""

import contextlib
import os
import socket
import threading
from concurrent.futures import Future

from kvcairn.cluster.peer import Peer
from kvcairn.model import page_format
from kvcairn.model.identity import Origin
from kvcairn.model.keys import Keys
from kvcairn.model.space import Space
from kvcairn.model.ticket import Ticket
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError
from kvcairn.protocol.dialer import Connection
from kvcairn.transfer.hit import Hit
from kvcairn.transfer.store import REPLY_SECONDS, prepare_for
from kvcairn.util.fork import fails_after_fork


class Write:
    """A store that ranks fill in, from `Cache.prepare`. Neither future ever raises.

    ticket: for the ranks; None if they have nothing to send.
    stored: the tokens now stored, once every rank's part is in; 0 if the write was dropped.
    is_outranked: once it has ended, whether the node cut it because all else was worth more.
    """

    def __init__(
        self, space: Space, keys: Keys, checkpoint: bool, after: "Hit | Write | None", origin: Origin
    ) -> None:
        self.ticket: Future[Ticket | None] = fails_after_fork(Future())
        self.stored: Future[int] = fails_after_fork(Future())
        for future in (self.ticket, self.stored):
            future.set_running_or_notify_cancel()
        self._space, self.keys, self.is_outranked = space, keys, False
        self._has_checkpoint = checkpoint and page_format.has_checkpoint(space, keys.length, 0)
        self.origins: wire.Origins = [(keys.length, origin)]
        self.history = wire.History()  # Of the pages that it continues, and in the end of its own.
        self._lock, self._cancelled = threading.Lock(), False
        self._connection: Connection | None = None
        self._process = os.getpid()
        if after is not None:
            if not isinstance(after, Hit | Write):
                raise TypeError(f"after must be a hit or an earlier write, not {type(after).__name__}")
            length = after.length if isinstance(after, Hit) else after.keys.length
            if not keys.extends(after.keys, length):
                raise ValueError(f"these tokens do not continue the {length} tokens of `after` in its space")
            self.history = after.history
            self.origins[:0] = after.origins

    def cancel(self) -> None:
        """Give the node its room back now, as when a request is aborted. It would expire otherwise."""
        if os.getpid() != self._process:  # A forked child's clean-up must not end its parent's write.
            return
        with self._lock, contextlib.suppress(OSError):
            self._cancelled = True
            if self._connection:
                socket.socket.shutdown(self._connection.socket, socket.SHUT_RDWR)

    def _request(self, found: wire.Found) -> wire.Prepare:
        keys, space, checkpoint = self.keys, self._space, None
        if self._has_checkpoint:
            size = page_format.checkpoint_bytes(space, keys.length, 0)
            checkpoint = wire.Checkpoint(keys.checkpoint(keys.length), keys.length, size, bytes(16))
        return prepare_for(space, keys, found, self.origins, checkpoint, continues=self.history)

    def _watch(self, connection: Connection | None) -> None:
        with self._lock:
            self._connection = connection
            if self._cancelled:
                raise ConnectionAbortedError("the write was cancelled")

    def send(self, peer: Peer, found: wire.Found) -> wire.Stored:
        try:
            with peer.connection(REPLY_SECONDS) as connection:
                self._watch(connection)
                try:
                    stored = self._hold_open(peer, connection, self._request(found))
                finally:
                    self._watch(None)
        except OSError:
            if self._cancelled or self.ticket.done():  # The ranks cannot be sent to another node.
                return wire.Stored(0, "abandoned")
            raise
        self.history, self.is_outranked = stored.history or self.history, stored.cut == "outranked"
        return stored

    def _hold_open(self, peer: Peer, connection: Connection, request: wire.Prepare) -> wire.Stored:
        connection.send(request)
        opened = connection.receive(wire.Opened, wire.Stored)
        if isinstance(opened, wire.Stored):
            return opened
        assert isinstance(opened, wire.Opened)
        keys, checkpoint = self.keys, request.checkpoint
        if not opened.first < opened.end <= keys.pages + bool(checkpoint):
            raise ProtocolError("the node asked for pages that were not offered")
        whole = checkpoint and opened.end > keys.pages
        length = keys.length if whole else opened.end * keys.space.page_tokens
        size = checkpoint.size if checkpoint and whole else 0
        node = str(peer.address), connection.welcome.incarnation
        self.ticket.set_result(
            Ticket(*node, opened.write, length, keys.space.digest, b"", size, opened.first, self._space.base)
        )
        connection.allow(opened.seconds + REPLY_SECONDS)
        stored = connection.receive(wire.Stored)
        # Only a write that got no ticket may be tried elsewhere.
        return (
            stored if stored.length or stored.cut != "no_room" else wire.Stored(0, "partial", stored.history)
        )

    def end(self, length: int) -> None:
        if not self.ticket.done():
            self.ticket.set_result(None)
        self.stored.set_result(length)
