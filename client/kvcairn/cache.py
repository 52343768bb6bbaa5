"""The cache as an engine sees it."""

import functools
import logging
import operator
import os
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.lookup import Lookup
from kvcairn.cluster.outcomes import OutcomeQueue, end_session
from kvcairn.cluster.peer import Peer
from kvcairn.cluster.placement import place
from kvcairn.cluster.prefetch import Prefetcher, plan
from kvcairn.cluster.search import Search
from kvcairn.memory.forms import Buffer
from kvcairn.memory.shard import Shard
from kvcairn.model.identity import Origin, SpaceInfo, as_label, as_text
from kvcairn.model.keys import Keys, Media, RecentPrompts
from kvcairn.model.signals import session_digest, signals_of
from kvcairn.model.space import Space
from kvcairn.model.ticket import Ticket
from kvcairn.objects import Objects
from kvcairn.protocol import messages as wire
from kvcairn.protocol.dialer import Dialer, dialer_for, in_zone
from kvcairn.transfer.arrays import ArrayStore, load_arrays
from kvcairn.transfer.buffers import Buffers, peer_for
from kvcairn.transfer.hit import Hit
from kvcairn.transfer.queue import StoreQueue
from kvcairn.transfer.transports.base import Worker
from kvcairn.transfer.write import Write
from kvcairn.util.address import Address, parse_addresses
from kvcairn.util.counters import Counters
from kvcairn.util.fork import fails_after_fork
from kvcairn.util.release import release
from kvcairn.util.threads import call_now, submit
from kvcairn.watch import SequenceWatch, T, Whereabouts

log = logging.getLogger("kvcairn")

CLOSE_SECONDS = 30.0
MAX_WRITES = 256
_MATCH_THREADS = 32


def _own_in(keys: Keys, own_tokens: int) -> int:
    if (own := operator.index(own_tokens)) < 0:
        raise ValueError(f"own_tokens cannot be negative, as {own} is")
    return min(own, keys.length)


def _streams(given: int | None) -> int | None:
    text = os.environ.get("KVCAIRN_STREAMS", "").strip() if given is None else str(given)
    if text and not (text.isdecimal() and 1 <= int(text) <= wire.MAX_LANES):
        name = "KVCAIRN_STREAMS" if given is None else "streams"
        raise ValueError(f"{name} must be a number from 1 to {wire.MAX_LANES}, not {text!r}")
    return int(text) if text else None


class Cache:
    """A client of one or more nodes, made by `connect`. It is safe to share between threads."""

    def __init__(
        self,
        addresses: Sequence[Address],
        dialer: Dialer,
        timeout: float,
        queue_bytes: int,
        shared_memory: bool,
    ) -> None:
        self._engine = dialer.engine
        self._pod = as_label(os.environ.get("POD_NAME") or socket.gethostname())
        self._run = secrets.token_hex(8)
        self._spaces: tuple[SpaceInfo, ...] = ()  # Those in use, the latest first.
        self._level = ("exact", "")
        self._counters = Counters()
        self._prompts = RecentPrompts()
        self.outcomes = OutcomeQueue(self._counters)
        self._reporter = ThreadPoolExecutor(1, "kvcairn-report")
        self._reporting: Future[None] | None = None
        self._cluster = Cluster(addresses, dialer, timeout, shared_memory, self._before_pings)
        self._matchers = ThreadPoolExecutor(_MATCH_THREADS, "kvcairn-match")
        self._prefetcher = Prefetcher()
        self._enders = Prefetcher()  # Ends of sessions must not wait behind fetches.
        self._queue_worker = Worker(self._counters)
        self._queue = StoreQueue(self._send, queue_bytes, self._counters)
        self._buffers: WeakSet[Buffers] = WeakSet()
        self._writers = ThreadPoolExecutor(MAX_WRITES, "kvcairn-write")
        self._writes, self._writes_lock = set[Write](), threading.Lock()
        self._closed = False

    def match(
        self, space: Space, tokens: Any, *, request_id: str = "", media: Media = (), own_tokens: int = 0
    ) -> Hit:
        """Lease the longest prefix of `tokens` that can be resumed. A sick or absent cache is a miss.

        `kvcairn explain` finds the lookup again by its `request_id`. `media` is (start, end, content hash)
        for each image or sound that some of the tokens stand for. `own_tokens` is the engine's own hit,
        which is not counted as saved.
        """
        keys = self._keys(space, tokens, media)
        return self._match(space, keys, self._deadline(), request_id, _own_in(keys, own_tokens))

    def match_async(
        self, space: Space, tokens: Any, *, request_id: str = "", media: Media = (), own_tokens: int = 0
    ) -> Future[Hit]:
        """`match`, for a scheduler that must not wait."""
        keys, deadline = self._keys(space, tokens, media), self._deadline()
        own = _own_in(keys, own_tokens)
        return fails_after_fork(submit(self._matchers, self._match, space, keys, deadline, request_id, own))

    def prefetch(self, space: Space, tokens: Any, *, media: Media = ()) -> Future[int]:
        """Bring the longest stored prefix of `tokens` into the nearest node's memory, in the background.

        The future gives the tokens that are then there; it never raises. It can be cancelled until it starts.
        """
        if future := self._prefetcher.submit(
            functools.partial(self._prefetch, self._keys(space, tokens, media))
        ):
            return fails_after_fork(future)
        self._counters.add("prefetches_dropped")
        return call_now(int)

    def load(
        self, space: Space, ticket: Ticket, out: Any = None, *, as_torch: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """`Hit.load`, for a hit that another process holds open."""
        if not isinstance(ticket, Ticket):
            raise TypeError(f"ticket must be a kvcairn.Ticket, not {type(ticket).__name__}; a miss has none")
        self._keys(space, [])
        loaded = load_arrays(peer_for(self._cluster, ticket), space, ticket, out, as_torch, self._counters)
        self.outcomes.loaded_whole(ticket)
        return loaded[:2]

    def register(
        self, space: Space, layers: Mapping[int, Buffer] | Sequence[Buffer], *, rank: int = 0, ranks: int = 1
    ) -> Buffers:
        """Declare the paged memory of this tensor-parallel rank: all layers, or a pipeline stage's by number.

        A tensor that does not fit its declaration raises ValueError.
        """
        self._keys(space, [])
        shard = Shard(space, layers, rank, ranks)
        all_layers = sum(group.layers for group in space.layout.groups)
        on_loaded = functools.partial(self.outcomes.loaded, int(rank), int(ranks), all_layers)
        buffers = Buffers(shard, self._cluster, self._counters, on_loaded)
        self._buffers.add(buffers)
        return buffers

    def prepare(
        self,
        space: Space,
        tokens: Any,
        *,
        after: Hit | Write | None = None,
        checkpoint: bool = True,
        run: str | None = None,
        media: Media = (),
        finish: str | None = None,
        session: str | None = None,
        keep_seconds: float | None = None,
        running: bool = False,
    ) -> Write:
        """Open a store of `tokens` for ranks to fill in, without waiting.

        `after` is the hit that every rank loaded and computed on, or the write of this run's earlier tokens.
        With `checkpoint=False` only whole pages are stored. The signals are as for `store`, and `running`
        says that a later write will offer these tokens again.
        """
        keys = self._keys(space, tokens, media)
        keys.signals = signals_of(finish, session, keep_seconds, running)
        write = Write(space, keys, checkpoint, after, self._origin(run))
        with self._writes_lock:
            admitted = not self._closed and len(self._writes) < MAX_WRITES
            if admitted:
                self._writes.add(write)
        if admitted:
            submit(self._writers, self._hold_open, write)
        else:
            self._counters.add("stores_dropped_closed" if self._closed else "stores_dropped_queue_full")
            write.end(0)
        return write

    def store(
        self,
        space: Space,
        tokens: Any,
        kv: Any,
        state: Mapping[str, Any] | None = None,
        *,
        after: Hit | None = None,
        run: str | None = None,
        media: Media = (),
        copy: bool = True,
        finish: str | None = None,
        session: str | None = None,
        keep_seconds: float | None = None,
    ) -> Future[int]:
        """Store the KV of all `tokens`, and the state after them, in the background.

        The future gives the tokens now stored, 0 if the store was dropped; it never raises. `after` is the
        hit that this sequence was computed on. `run` goes into the origin. With `copy=False`, `kv` is sent
        from where it lies and must not change until the future is done; `state` is always copied.

        The last three help eviction. `finish` is why the request ended, such as "tool_calls" or "stop".
        `session` names its conversation for `end_session`. `keep_seconds` is a hint of how long its client
        may stay away, and with 0 it will not come back.
        """
        keys = self._keys(space, tokens, media)
        keys.signals = signals_of(finish, session, keep_seconds)
        if not isinstance(after, Hit | None):
            raise TypeError(f"after must be the hit that is continued, not {type(after).__name__}")
        content_hashes, origins = after.inherited_by(keys) if after else ([], [])
        origins = [*origins, (keys.length, self._origin(run))]
        return self._queue.submit(ArrayStore(space, keys, kv, state, content_hashes, origins, copy))

    def end_session(self, session: str) -> Future[int]:
        """Say in the background that a conversation has ended, so that what only it stored is evicted first.

        The future gives how many tokens that is; it never raises. They can be hit until they are evicted.
        """
        self._cluster.check_process()
        if future := self._enders.submit(
            functools.partial(end_session, self._cluster, session_digest(session))
        ):
            return fails_after_fork(future)
        self._counters.add("session_ends_dropped")
        return call_now(int)

    def pin(self, space: Space, tokens: Any, seconds: float) -> int:
        """Keep the longest stored prefix of `tokens` for `seconds` from now.

        Returns that prefix's length, or 0 if there is none on a node, or the tenant has pinned too much.
        """
        if not 0 < seconds <= wire.MAX_PIN_SECONDS:
            raise ValueError(
                f"a pin lasts more than 0 and at most {wire.MAX_PIN_SECONDS} seconds, not {seconds!r}"
            )
        with self.match(space, tokens) as hit:
            if hit.peer and hit.ticket:
                try:
                    hit.peer.ask(wire.Pin(hit.ticket.lease, float(seconds)), wire.Done)
                except OSError as error:
                    log.warning("%d tokens were not pinned: %s", hit.length, error)
                    return 0
            return hit.length

    def unpin(self, space: Space, tokens: Any) -> bool:
        """End the pin on exactly these tokens, as many as `pin` returned. Returns whether there was one."""
        keys, cluster = self._keys(space, tokens), self._cluster
        whole_pages = keys.chain[-1] if keys.length % space.page_tokens == 0 else b""
        request = wire.Unpin(keys.checkpoint(keys.length) + whole_pages)
        answers = cluster.ask(cluster.peers(cluster.timeout), request, wire.Stored, cluster.timeout)
        return any(answer.length for answer in answers.values())

    def watch(self, on_change: Callable[[T, Whereabouts, Whereabouts], None]) -> SequenceWatch[T]:
        """For a connector that tells routers what is stored. It must close the watch before this client."""
        self._cluster.check_process()
        return SequenceWatch(self._cluster, on_change)

    def objects(self, namespace: str) -> Objects:
        """Plain objects under opaque keys. A purge by model takes the namespace as the model."""
        self._cluster.check_process()
        if not isinstance(namespace, str) or not namespace:
            raise ValueError(f"a namespace must be some text, not {namespace!r}")
        return Objects(namespace, self._cluster, self._origin, self._counters)

    def announce(self, space: Space | None = None, level: str = "exact", why: str = "") -> None:
        """Tell `kvcairn status` this engine's space, and the level that it has had to fall back to."""
        self._cluster.check_process()
        self._level = (as_label(level), as_text(why))
        if space is not None:
            self._keys(space, [])

    def report_first_token(
        self, space: Space, seconds: float, source: str, saved_gpu_seconds: float = 0.0
    ) -> None:
        """Tell `kvcairn status`, without waiting, how long a request took to its first token.

        `source` is "cache" if it loaded a hit, "engine" if the engine had most of it, and else "computed".
        """
        self._keys(space, [])
        if source not in wire.SOURCES:
            raise ValueError(f"source must be one of {', '.join(wire.SOURCES)}, not {source!r}")
        if not (0 <= seconds <= 1e6 and 0 <= saved_gpu_seconds <= 1e6):
            raise ValueError(
                f"times must be from 0 to 1e6 seconds, not {seconds!r} and {saved_gpu_seconds!r}"
            )
        outcome = wire.Outcome(space.info.model, gpu_seconds=float(saved_gpu_seconds), source=source)
        outcome.first_token_seconds = float(seconds)
        self.outcomes.add("", outcome)

    def stats(self) -> Counter[str]:
        """This client's counters, which docs/reference/python.md lists."""
        self._cluster.check_process()
        return self._counters.snapshot()

    def close(self) -> None:
        """Finish the queued stores and transfers, then disconnect. In a forked child it does nothing."""
        if self._cluster.is_inherited:
            return
        self._closed = True
        self._prefetcher.close()
        self._queue.close(CLOSE_SECONDS)
        for buffers in list(self._buffers):
            buffers.close()
        with self._writes_lock:
            writes = list(self._writes)
        wait([write.stored for write in writes], self._cluster.timeout)
        for write in writes:
            write.cancel()
        self._enders.close(self._cluster.timeout)
        self._writers.shutdown(wait=False)
        self._matchers.shutdown(wait=False)
        self._reporter.shutdown(wait=False)
        wait(filter(None, [self._reporting]), self._cluster.timeout)
        self.outcomes.send(self._cluster)
        self._cluster.close()

    def start(self) -> Self:
        """Begin to look for the nodes. `connect` does this."""
        self._queue.start()
        self._cluster.start()
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _deadline(self) -> float:
        return time.monotonic() + self._cluster.timeout

    def _origin(self, run: str | None = None) -> Origin:
        name = as_label(self._run if run is None else str(run))
        return Origin(name, self._engine, self._pod, time.time(), born=time.monotonic())

    def _keys(self, space: Space, tokens: Any, media: Media = ()) -> Keys:
        if not isinstance(space, Space):
            raise TypeError(f"space must be a kvcairn.Space, not {type(space).__name__}")
        self._cluster.check_process()
        others = (info for info in self._spaces if info.digest != space.digest)
        self._spaces = (space.info, *others)[: wire.MAX_ANNOUNCED_SPACES]
        return Keys(space.info, tokens, media)

    def _before_pings(self, next_ping_seconds: float) -> wire.EngineInfo | None:
        """Send the queued outcomes, and return what the next pings say of this engine."""
        if self.outcomes and not (self._reporting and not self._reporting.done()):
            self._reporting = submit(self._reporter, self.outcomes.send, self._cluster)
        if not self._engine:
            return None
        level, why = self._level
        spaces = list(self._spaces)
        return wire.EngineInfo(
            self._run, self._engine, self._pod, release(), level, why, spaces, next_ping_seconds
        )

    def _match(self, space: Space, keys: Keys, deadline: float, request_id: str, own_tokens: int) -> Hit:
        lookup = Lookup(self._cluster, keys, deadline, own_tokens=own_tokens).run()
        lookup.send_report(str(request_id), self.outcomes.by_engine)
        self._prompts.remember(keys)
        self._counters.add(f"matches_{lookup.reason}")
        self._counters.add("lookup_requests", lookup.requests)
        self._counters.add("tokens_asked", keys.length)
        self._counters.add("tokens_matched", lookup.leased.length)
        return Hit(space, keys, lookup, self._counters, self.outcomes)

    def _prefetch(self, keys: Keys) -> int:
        fetch = plan(self._cluster, keys, self._deadline(), self._cluster.zone)
        self._counters.add("prefetches")
        self._counters.add("tokens_prefetched", length := fetch.run() if fetch else 0)
        return length

    def _place(self, keys: Keys, send: Callable[[Peer, wire.Found], wire.Stored]) -> int:
        keys.prompt_tokens = self._prompts.longest_in(keys)
        stored = place(Search(self._cluster, keys, self._deadline()).run(), send)
        if not stored.cut:
            self._counters.add("stores")
        elif stored.cut == "partial":  # No hit yet, but the next write goes on from there.
            self._counters.add("stores_cut_partial")
        elif stored.cut == "outranked":  # The node's choice, and no fault.
            self._counters.add("stores_cut_outranked")
        elif self._counters.add(f"stores_{'cut' if stored.length else 'dropped'}_{stored.cut}") == 1:
            log.warning("%d of %d tokens were stored: %s", stored.length, keys.length, stored.cut)
        return stored.length

    def _send(self, store: ArrayStore) -> int:
        return self._place(store.keys, functools.partial(store.send, worker=self._queue_worker))

    def _hold_open(self, write: Write) -> None:
        length = 0
        try:
            length = self._place(write.keys, write.send)
        except Exception:  # The engine must get its answer.
            log.exception("a write failed")
            self._counters.add("stores_dropped_error")
        with self._writes_lock:
            self._writes.remove(write)
        write.end(length)


def connect(
    address: str,
    *,
    engine: str = "python",
    timeout: float = 1.0,
    queue_bytes: int = 1 << 30,
    shared_memory: bool = True,
    credential: str | None = None,
    credential_file: str | Path | None = None,
    ca_file: str | Path | None = None,
    zone: str | None = None,
    streams: int | None = None,
) -> Cache:
    """A client of the nodes at `address`: "host:port", or several with commas. They need not be up yet.

    A host name stands for all its addresses. docs/reference/python.md explains the options.
    """
    if not isinstance(address, str):
        raise TypeError(f"address must be text such as '127.0.0.1:7480', not {type(address).__name__}")
    if not 0 < timeout <= 3600:
        raise ValueError(f"timeout must be above 0 and at most 3600 seconds, not {timeout!r}")
    if not isinstance(queue_bytes, int) or queue_bytes < 0:
        raise ValueError(f"queue_bytes must be a number of bytes, not {queue_bytes!r}")
    if isinstance(shared_memory, str):  # "false" would count as true.
        raise TypeError(f"shared_memory must be True or False, not the text {shared_memory!r}")
    dialer = replace(dialer_for(engine, credential, credential_file, ca_file), streams=_streams(streams))
    zone_file = os.environ.get("KVCAIRN_ZONE_FILE") if zone is None else None
    zone = os.environ.get("KVCAIRN_ZONE", "") if zone is None else zone
    dialer = in_zone(dialer, zone, Path(zone_file) if zone_file else None)
    return Cache(parse_addresses(address), dialer, timeout, queue_bytes, shared_memory).start()
