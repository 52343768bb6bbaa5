"""The cache as an engine sees it."""

import logging
import os
import random
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

from kvcairn import _protocol as wire
from kvcairn._address import parse_addresses
from kvcairn._channel import ProtocolError
from kvcairn._counters import Counters
from kvcairn._hit import Hit
from kvcairn._keys import Keys
from kvcairn._load import Load, Ticket
from kvcairn._peer import Incompatible, Peer
from kvcairn._queue import StoreQueue
from kvcairn._space import Space
from kvcairn._store import Store

log = logging.getLogger("kvcairn")

CLOSE_SECONDS = 30.0
_THREADS = 32
_RANDOM = random.SystemRandom()  # Not the caller's seeded generator.

T = TypeVar("T")


class Cache:
    """A client of one or more nodes, made by `connect`. It is safe to share between threads."""

    def __init__(self, peers: list[Peer], engine: str, timeout: float, queue_bytes: int) -> None:
        self._peers = {str(peer.address): peer for peer in peers}
        self._engine = engine
        self._pod = wire.label(os.environ.get("POD_NAME") or socket.gethostname())
        self._run = secrets.token_hex(8)
        self._timeout = timeout
        self._closed = False
        self._counters = Counters()
        self._askers = ThreadPoolExecutor(_THREADS, "kvcairn-ask")
        self._matchers = ThreadPoolExecutor(_THREADS, "kvcairn-match")
        self._queue = StoreQueue(self._send, queue_bytes, self._counters)

    def match(self, space: Space, tokens: Any) -> Hit:
        """Lease the longest prefix of `tokens` that can be resumed. A sick or absent cache is a miss."""
        return self._match(Keys(space, tokens), time.monotonic() + self._timeout)

    def match_async(self, space: Space, tokens: Any) -> Future[Hit]:
        """`match`, for a scheduler that must not wait."""
        return _on(self._matchers, self._match, Keys(space, tokens), time.monotonic() + self._timeout)

    def load(
        self, space: Space, ticket: Ticket, out: Any = None, *, as_torch: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """`Hit.load`, for a hit that another process holds open."""
        if ticket.node not in self._peers:
            raise ValueError(f"the ticket is for node {ticket.node}, not for {', '.join(self._peers)}")
        return Load(self._peers[ticket.node], space, ticket, self._counters).run(out, as_torch)

    def store(
        self,
        space: Space,
        tokens: Any,
        kv: Any,
        state: Mapping[str, Any] | None = None,
        *,
        after: Hit | None = None,
        run: str | None = None,
        copy: bool = True,
    ) -> Future[int]:
        """Store the KV of all `tokens`, and the state after them, in the background.

        The future gives the tokens now stored, 0 if the store was dropped; it never raises. `after` is the
        hit that this sequence was computed on. `run` goes into the origin. With `copy=False`, `kv` is sent
        from where it lies and must not change until the future is done; `state` is always copied.
        """
        origin = wire.Origin(wire.label(run or self._run), self._engine, self._pod, time.time())
        return self._queue.submit(Store(Keys(space, tokens), kv, state, after, origin, copy))

    def stats(self) -> Counter[str]:
        """This client's counters, which docs/python.md lists."""
        return self._counters.snapshot()

    def close(self) -> None:
        """Finish the queued stores, then disconnect."""
        self._queue.close(CLOSE_SECONDS)
        self._closed = True
        self._matchers.shutdown(wait=False)
        self._askers.shutdown(wait=False)
        for peer in self._peers.values():
            peer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, keys: Keys, deadline: float) -> tuple[list[tuple[Peer, wire.Found]], str]:
        """What each node holds, the most first, and the reason to give if none answered."""
        request = wire.Match(b"".join(keys.chain), keys.space.layout.recurrent)

        def ask(peer: Peer) -> wire.Found:
            with peer.connection() as connection:
                connection.send(request)
                found = connection.receive(wire.Found)
                if found.pages > keys.pages:
                    raise ProtocolError("the node found more pages than were asked for")
                return found

        peers = list(self._peers.values())
        if self._closed:
            return [], "unreachable"
        # Resolving a name has no timeout of its own, so only a lone IP address is asked on this thread.
        if len(peers) == 1 and peers[0].address.is_numeric:
            asked = {_at_once(ask, peers[0]): peers[0]}
        else:
            asked = {_on(self._askers, ask, peer): peer for peer in peers}
            # A silent node must leave time to lease from the others.
            wait(asked, (1.0 if len(asked) == 1 else 0.75) * (deadline - time.monotonic()))
        answers, reason = [], "unreachable"
        for future, peer in asked.items():
            try:
                answers.append((peer, future.result(0)))
                peer.note_success()
            except OSError as error:
                future.cancel()
                peer.note_failure(error if error.args else TimeoutError("no answer in time"))
                if isinstance(error, Incompatible):
                    reason = "incompatible"
        _RANDOM.shuffle(answers)  # New conversations spread over the nodes.
        return sorted(answers, key=lambda answer: _promise(keys, answer[1]), reverse=True), reason

    def _match(self, keys: Keys, deadline: float) -> Hit:
        answers, reason = self._ask(keys, deadline)
        best = None
        for peer, found in answers:
            if best is not None and _promise(keys, found) <= best.length:
                break
            try:
                hit = Hit._acquire(peer, keys, found, self._counters, max(deadline - time.monotonic(), 0.001))
            except OSError as error:
                peer.note_failure(error)
                continue
            if best is None or hit.length > best.length:
                best, hit = hit, best or Hit(keys, self._counters, reason)
            hit.close()
        best = best or Hit(keys, self._counters, reason)
        self._counters.add(f"matches_{best.reason}")
        self._counters.add("tokens_asked", keys.length)
        self._counters.add("tokens_matched", best.length)
        return best

    def _send(self, store: Store) -> int:
        answers, reason = self._ask(store.keys, time.monotonic() + self._timeout)
        stored = wire.Stored(0, reason)
        if answers:
            peer, found = answers[0]
            try:
                stored = store.send(peer, found, self._counters)
            except OSError as error:
                peer.note_failure(error)
        if not stored.cut:
            self._counters.add("stores")
        elif (
            self._counters.add(f"stores_{'cut' if stored.length else 'dropped'}_{stored.cut}") == 1
            and answers
        ):
            log.warning("%d of %d tokens were stored: %s", stored.length, store.keys.length, stored.cut)
        return stored.length


def _at_once(call: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()
    try:
        future.set_result(call(*arguments))
    except OSError as error:
        future.set_exception(error)
    return future


def _on(threads: ThreadPoolExecutor, call: Callable[..., T], *arguments: Any) -> Future[T]:
    try:
        return threads.submit(call, *arguments)
    except RuntimeError:  # The client is closed, or the interpreter is exiting.
        return _at_once(call, *arguments)


def _promise(keys: Keys, found: wire.Found) -> int:
    """The most tokens that this answer can lead to."""
    return max([found.pages * keys.space.page_tokens, *(n for n in found.lengths if n <= keys.length)])


def connect(
    address: str,
    *,
    engine: str = "python",
    timeout: float = 1.0,
    queue_bytes: int = 1 << 30,
    shared_memory: bool = True,
) -> Cache:
    """A client of the nodes at `address` ("host:port", or several with commas). They need not be up yet.

    `engine` goes into the origin of what is stored. `timeout` bounds a match, and each step of a load.
    `queue_bytes` bounds the copies that wait to be stored.
    """
    if not isinstance(address, str):
        raise TypeError(f"address must be text such as '127.0.0.1:7480', not {type(address).__name__}")
    if not 0 < timeout <= 3600:
        raise ValueError(f"timeout must be above 0 and at most 3600 seconds, not {timeout!r}")
    engine = wire.label(engine)
    peers = [Peer(node, engine, timeout, shared_memory) for node in parse_addresses(address)]
    return Cache(peers, engine, timeout, queue_bytes)
