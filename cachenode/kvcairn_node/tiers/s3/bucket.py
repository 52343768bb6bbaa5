"""The requests to a bucket, and whether it can be relied on now."""

import contextlib
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from kvcairn_node.config import S3Config
from kvcairn_node.index.leases import Gone
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.tiers.shared import TierFailed

log = logging.getLogger("kvcairn.node")

T = TypeVar("T")

FORMAT = 1
REQUEST_SECONDS = 30.0  # For one that no engine waits for.
PAUSE_SECONDS = 5.0
_READERS, _HELPERS = 16, 8
_LOG_SECONDS = 60


def stamp(seconds: float) -> str:
    """The start of the names of what is written at this time. Names sort as their times do."""
    return f"{max(0, int(1000 * seconds)):012x}"


def new_name(seconds: float) -> str:
    return f"{stamp(seconds)}-{secrets.token_hex(8)}"


def result_of(request: "Future[T]", seconds: float | None = None) -> T:
    """Wait for a request. A socket's timeout would not end an answer that trickles in."""
    seconds = seconds or REQUEST_SECONDS
    try:
        return request.result(seconds)
    except (TimeoutError, CancelledError):
        request.cancel()
        raise TierFailed(f"S3 gave no answer within {seconds:g} s") from None


class Breaker:
    """Keeps one kind of work away from S3 for a while after that has failed."""

    def __init__(self, work: str, metrics: NodeMetrics) -> None:
        self._work, self._metrics = work, metrics
        self._why, self._until, self._logged_at = "", -math.inf, -math.inf

    @property
    def error(self) -> str:
        """Why the work is paused, if it is."""
        return self._why if time.monotonic() < self._until else ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except TierFailed as error:
            self._why, now = f"cannot {self._work}: {error}", time.monotonic()
            self._until = now + PAUSE_SECONDS
            self._metrics.errors.labels("s3").inc()
            if now > self._logged_at + _LOG_SECONDS:
                self._logged_at = now
                log.warning("S3: %s", self._why)
            raise


class Bucket:
    """Our part of a bucket. Requests raise TierFailed, and `get` raises Gone for what is not there."""

    def __init__(self, config: S3Config, metrics: NodeMetrics) -> None:
        # Loads have threads of their own, so that they never queue behind writes or a purge.
        self._readers = ThreadPoolExecutor(_READERS, "s3-read")
        self._helpers = ThreadPoolExecutor(_HELPERS, "s3")
        self._config, self._metrics = config, metrics
        self._root = f"{config.prefix}/{FORMAT}/".lstrip("/")
        self._client: Any = None
        self._connecting = threading.Lock()

    @contextlib.contextmanager
    def _request(self, kind: str) -> Iterator[Any]:
        from kvcairn_node.tiers.s3 import client

        with self._connecting:
            self._client = self._client or client.connect(self._config, _READERS + _HELPERS + 2)
        self._metrics.s3_requests.labels(kind).inc()
        with client.translated_errors():
            yield self._client

    def start(self, work: Callable[[], T], for_load: bool = False) -> "Future[T]":
        try:
            return (self._readers if for_load else self._helpers).submit(work)
        except RuntimeError as error:
            raise TierFailed(f"S3 cannot be asked: {error}") from error

    def each(self, work: Callable[[str], T], names: Iterable[str]) -> Iterator[T]:
        """The results for these objects, side by side."""
        requests = [self.start(partial(work, name)) for name in names]
        try:
            yield from map(result_of, requests)
        finally:
            for request in requests:
                request.cancel()

    def get(self, name: str, start: int = 0, size: int = 0) -> bytes:
        """So many bytes of an object, or without a size all of it."""
        part = {"Range": f"bytes={start}-{start + size - 1}"} if size else {}
        with self._request("get") as client:
            answer = client.get_object(Bucket=self._config.bucket, Key=self._root + name, **part)
            with contextlib.closing(answer["Body"]) as body:
                if size and answer["ContentLength"] != size:
                    raise Gone(f"S3 has {answer['ContentLength']} bytes of it where {size} belong")
                data: bytes = body.read()
        self._metrics.s3_bytes.labels("read").inc(len(data))
        return data

    def put(self, name: str, data: bytes) -> None:
        with self._request("put") as client:
            client.put_object(Bucket=self._config.bucket, Key=self._root + name, Body=data)
        self._metrics.s3_bytes.labels("written").inc(len(data))

    def delete(self, name: str) -> str:
        with contextlib.suppress(Gone), self._request("delete") as client:
            client.delete_object(Bucket=self._config.bucket, Key=self._root + name)
        return name

    def list(self, folder: str, after: str = "") -> dict[str, int]:
        """The sizes of a folder's objects, by name in ascending order."""
        sizes: dict[str, int] = {}
        where = {"StartAfter": self._root + folder + after} if after else {}
        while True:
            with contextlib.suppress(Gone), self._request("list") as client:
                page = client.list_objects_v2(Bucket=self._config.bucket, Prefix=self._root + folder, **where)
                sizes |= {o["Key"].removeprefix(self._root): o["Size"] for o in page.get("Contents", ())}
                if not page["IsTruncated"]:
                    return sizes
                if page["NextContinuationToken"] not in where.values():
                    where = {"ContinuationToken": page["NextContinuationToken"]}
                    continue
            raise TierFailed("S3 did not finish a listing")

    def close(self) -> None:
        for threads in (self._readers, self._helpers):
            threads.shutdown(wait=False, cancel_futures=True)
        if self._client:
            self._client.close()
