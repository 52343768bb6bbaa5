"""Finding each miss's cause. Any node may have lost the pages, so all are asked, after the lookup."""

import threading
import time
from collections import deque

from kvcairn.interfaces.node import Cluster
from kvcairn.protocol.admin_messages import TRACES_AT_ONCE, AllTraced, PastLookup, Traces, trace_of
from kvcairn.protocol.misses import cause_of
from kvcairn_node.observe.savings import SavingsCounter

PAUSE_SECONDS = 0.5
_MOST_WAITING = 4096


class Misses:
    """The misses whose cause is yet to be found."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting = deque[PastLookup]()
        self._is_working = False

    def add(self, past: PastLookup, cluster: Cluster, savings: SavingsCounter) -> None:
        """Queue a miss. A thread runs only while some wait."""
        with self._lock:
            if len(self._waiting) >= _MOST_WAITING:
                _settle(past, "unknown", savings)
                return
            self._waiting.append(past)
            if not self._is_working:
                threading.Thread(
                    target=self._work, args=[cluster, savings], name="misses", daemon=True
                ).start()
                self._is_working = True

    def _work(self, cluster: Cluster, savings: SavingsCounter) -> None:
        try:
            time.sleep(PAUSE_SECONDS)  # So that one request to each node serves many.
            while some := self._take():
                request = Traces([trace_of(past) for past in some])
                peers = [peer for peer in cluster.peers() if peer.status]
                answers = cluster.ask(peers, request, AllTraced, cluster.timeout, may_be_slow=True)
                for number, past in enumerate(some):
                    traces = [answer.traced[number] for answer in answers.values()]
                    _settle(past, cause_of(past.report, traces) if traces else "unknown", savings)
                if len(some) < TRACES_AT_ONCE:
                    time.sleep(PAUSE_SECONDS)
        except BaseException:
            self._is_working = False
            raise

    def _take(self) -> list[PastLookup]:
        with self._lock:
            some = [self._waiting.popleft() for _ in range(min(len(self._waiting), TRACES_AT_ONCE))]
            self._is_working = bool(some)
            return some


def _settle(past: PastLookup, cause: str, savings: SavingsCounter) -> None:
    past.cause = cause
    savings.count_miss(past.tenant, past.report.space.model, cause)
