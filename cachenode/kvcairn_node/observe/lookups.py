"""A bounded record of recent lookups, and of what was loaded of them."""

import re
import secrets
import threading
import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import PastLookup
from kvcairn.protocol.misses import is_miss
from kvcairn.util.latest import remember

MAX_LOOKUPS = 4096
_MAX_LEASES = 8192
_MAX_RECALLED = 16
_MAX_MISSES_LISTED = 50


@dataclass
class _LeaseProgress:
    """Which ranks have loaded a lease.

    Its lookup and its ranks' loads come on different connections, and so in any order.
    """

    lookup: PastLookup | None = None
    layers: dict[tuple[int, int], int] = field(default_factory=lambda: defaultdict(int))  # By (ranks, rank).
    first_token: int = 0
    is_whole: bool = False


def _vllm_ids(response_id: str) -> re.Pattern[str]:
    """The request ids behind a response's id.

    vLLM puts a sample's number in front, and a prompt's number and 8 random characters behind.
    """
    return re.compile(rf"(\d+_)?{re.escape(response_id)}([-_]\d+)?(-[0-9a-f]{{8}})?")


class Lookups:
    """The recent lookups, by request id and by lease."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_id = OrderedDict[tuple[str, str], list[PastLookup]]()  # By tenant and request.
        self._leases = OrderedDict[tuple[str, int], _LeaseProgress]()

    def add(self, tenant: str, engine: str, report: wire.Report) -> PastLookup:
        past = PastLookup(time.time(), tenant, engine, report)
        if not report.request_id and is_miss(report):  # It needs a name to be explained by.
            report.request_id = f"miss-{secrets.token_hex(4)}"
        if report.request_id:
            with self._lock:
                earlier = self._by_id.get(key := (tenant, report.request_id), [])
                remember(self._by_id, key, [*earlier[-3:], past], MAX_LOOKUPS)
        return past

    def join(self, tenant: str, number: int, news: PastLookup | wire.Loaded) -> PastLookup | None:
        """Record a lease's lookup, or a rank's load of it.

        Returns the lease's lookup once, when every layer has been loaded on every rank.
        """
        with self._lock:
            lease = self._leases.get((tenant, number)) or _LeaseProgress()
            remember(self._leases, (tenant, number), lease, _MAX_LEASES)
            if isinstance(news, PastLookup):
                lease.lookup = news
            elif not lease.is_whole and len(lease.layers) < wire.MAX_RANKS:
                lease.layers[news.ranks, news.rank] |= int.from_bytes(news.layers, "little")
                lease.first_token = max(lease.first_token, news.first_token)
                lease.is_whole = all(
                    lease.layers.get((news.ranks, rank), 0).bit_count() == news.all_layers
                    for rank in range(news.ranks)
                )
            if not (lease.is_whole and (past := lease.lookup)):
                return None
            own, lease.lookup = max(past.report.own_tokens, lease.first_token), None
            past.loaded_tokens = max(0, past.report.leased.length - own)
            return past

    def note_outcome(self, tenant: str, outcome: wire.Outcome) -> None:
        with self._lock:
            for past in self._by_id.get((tenant, outcome.request_id), [])[-1:]:
                past.loaded_tokens, past.declined = outcome.loaded_tokens, outcome.declined
                past.report.own_tokens = outcome.own_tokens

    def _all(self) -> list[PastLookup]:
        with self._lock:
            return [past for some in self._by_id.values() for past in some]

    def of_request(self, request_id: str) -> list[PastLookup]:
        known, of_vllm = self._all(), _vllm_ids(request_id)
        found = [past for past in known if past.report.request_id == request_id] or [
            past for past in known if past.engine == "vllm" and of_vllm.fullmatch(past.report.request_id)
        ]
        return found[-_MAX_RECALLED:]

    def misses(self) -> list[PastLookup]:
        return [past for past in self._all() if past.cause or past.declined][-_MAX_MISSES_LISTED:]
