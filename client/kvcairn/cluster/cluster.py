"""The nodes behind some addresses, kept fresh in the background, and asking several of them at once."""

import logging
import os
import threading
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Self

from kvcairn.cluster.peer import Peer
from kvcairn.cluster.shared_arena import OnArena
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import M
from kvcairn.protocol.dialer import Dialer
from kvcairn.util.address import Address
from kvcairn.util.fork import check_process
from kvcairn.util.threads import call_now, submit

log = logging.getLogger("kvcairn")

PING_SECONDS = 0.5
_THREADS = 64


class Cluster:
    """The nodes behind some addresses. A background thread resolves the names and pings each node."""

    def __init__(
        self,
        addresses: Sequence[Address],
        dialer: Dialer,
        timeout: float,
        shared_memory: bool = False,
        announce: Callable[[float], wire.EngineInfo | None] = lambda _seconds: None,
        fixed: Sequence[Peer] = (),
    ) -> None:
        self.timeout = timeout
        self.unresolved: dict[Address, OSError] = {}
        self._process = os.getpid()
        self._addresses = addresses
        self._dialer = dialer
        self._announce = announce
        self._new_peer = partial(Peer, dialer=dialer, timeout=timeout, shared_memory=shared_memory)
        self._fixed = list(fixed)
        self._on_arena: OnArena | None = None
        self._peers = {
            given: [self._new_peer(given, given.host)] if given.is_numeric else [] for given in addresses
        }
        self._askers = ThreadPoolExecutor(_THREADS, "kvcairn-ask")
        self._pingers = ThreadPoolExecutor(_THREADS, "kvcairn-ping")
        self._pings: dict[Peer, Future[None]] = {}
        self._resolving: dict[Address, threading.Thread] = {}
        self._first_round = threading.Event()
        self._wake = threading.Event()
        self._closed = False

    def start(self) -> Self:
        """Begin to resolve the names and to ping the nodes, in the background."""
        threading.Thread(target=self._watch, name="kvcairn-watch", daemon=True).start()
        return self

    def peers(self, seconds: float = 0.0) -> list[Peer]:
        """The known nodes, each once however many addresses it has.

        A new client waits `seconds` to meet them.
        """
        self.check_process()
        self._first_round.wait(seconds)
        distinct: dict[object, Peer] = {}
        for peer in self.all_peers():
            distinct.setdefault(peer.incarnation if peer.status else peer.address, peer)
        return list(distinct.values())

    @property
    def zone(self) -> str:
        return self._dialer.zone()

    def watch_arenas(self, on_arena: OnArena) -> None:
        """From now on, each ping calls this with the arena of a node on this host."""
        self._on_arena = on_arena
        self._wake.set()

    def check_process(self) -> None:
        check_process(self._process)

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def all_peers(self) -> list[Peer]:
        return [*self._fixed, *(peer for peers in self._peers.values() for peer in peers)]

    def ask(
        self,
        peers: Sequence[Peer],
        request: wire.Message,
        expected: type[M],
        seconds: float,
        may_be_slow: bool = False,
    ) -> dict[Peer, M]:
        """Send one request to several nodes, and return the answers that came in time.

        A node that is to blame for giving none has its `error`.
        """
        if len(peers) == 1:
            asked = {peers[0]: call_now(peers[0].ask, request, expected, seconds)}
        else:
            asked = {peer: submit(self._askers, peer.ask, request, expected, seconds) for peer in peers}
            wait(asked.values(), seconds)
        answers = {}
        for peer, future in asked.items():
            try:
                answers[peer] = future.result(0)
            except OSError as error:
                future.cancel()
                if may_be_slow and isinstance(error, TimeoutError):
                    self._wake.set()  # A ping shows whether it is the node, or only this request.
                elif getattr(error, "code", "") != "redis":
                    self.note_failure(peer, error if error.args else TimeoutError("no answer in time"))
        return answers

    def why_missing(self, asked: Sequence[Peer], answered: Container[Peer]) -> dict[str, str]:
        """Why each of these nodes gave no answer, and why names do not resolve, by address."""
        names = {str(name): f"the name does not resolve: {e.strerror}" for name, e in self.unresolved.items()}
        return names | {str(peer.address): str(peer.error) for peer in asked if peer not in answered}

    def note_failure(self, peer: Peer, error: OSError) -> None:
        was_well = peer.status is not None
        peer.note_failure(error)
        if was_well:
            self._wake.set()  # If it was only slow for a moment, a ping now shows that.

    def _watch(self) -> None:
        while not self._closed:
            self._wake.clear()
            self._dialer.refresh()
            self._resolve_names()
            peers = self.all_peers()
            # The more nodes, the less often each is pinged.
            pause = PING_SECONDS * min(20, max(1, len(peers) / 8))
            pause = max([pause, *(status.ping_seconds for peer in peers if (status := peer.status))])
            engine = self._announce(pause)
            pings = {peer: ping for peer in peers if (ping := self._pings.get(peer)) and not ping.done()}
            try:
                for peer in (peer for peer in peers if peer not in pings):
                    pings[peer] = self._pingers.submit(peer.ping, engine, self._on_arena)
            except RuntimeError:  # Closed, or the interpreter is exiting.
                break
            self._pings = pings
            if not self._first_round.is_set():
                wait(pings.values(), self.timeout / 4)
                self._first_round.set()
            self._wake.wait(pause)
        self._first_round.set()

    def _resolve_names(self) -> None:
        """Resolve the host names on threads of their own, since a resolver has no timeout."""
        for given in self._addresses:
            if not given.is_numeric and not (given in self._resolving and self._resolving[given].is_alive()):
                self._resolving[given] = threading.Thread(target=self._resolve, args=[given], daemon=True)
                self._resolving[given].start()
        deadline = time.monotonic() + (0.05 if self._first_round.is_set() else self.timeout)
        for thread in self._resolving.values():
            thread.join(deadline - time.monotonic())

    def _resolve(self, given: Address) -> None:
        try:
            found = self._dialer.resolve(given)
        except OSError as error:  # The nodes that it named last time may well be there.
            if given not in self.unresolved:
                log.warning("cannot resolve the cache's name %s: %s", given.host, error)
            self.unresolved = self.unresolved | {given: error}
            return
        self.unresolved = {name: error for name, error in self.unresolved.items() if name != given}
        old = {peer.address: peer for peer in self._peers[given]}
        self._peers[given] = [old.pop(at) if at in old else self._new_peer(at, given.host) for at in found]
        for peer in self._peers[given] if self._closed else old.values():
            peer.close()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._askers.shutdown(wait=False)
        self._pingers.shutdown(wait=False, cancel_futures=True)
        for peer in self.all_peers():
            peer.close()
