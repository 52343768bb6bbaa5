"""A whole node, started from its configuration."""

import contextlib
import logging
import secrets
from typing import Self

from prometheus_client import ProcessCollector

from kvcairn import _protocol as wire
from kvcairn_node.config import Config
from kvcairn_node.listener import Listener
from kvcairn_node.metrics import Metrics, StorageCollector
from kvcairn_node.session import Session
from kvcairn_node.storage import Storage
from kvcairn_node.tiers.arena import Arena
from kvcairn_node.tiers.disk import Disk
from kvcairn_node.web import Routes

log = logging.getLogger("kvcairn.node")

MAX_CONNECTIONS = 1024
MAX_HTTP_CONNECTIONS = 64
FLUSH_SECONDS = 20.0


class Node:
    """Serves from background threads until it is closed. Raises StartError if it cannot start."""

    def __init__(self, config: Config) -> None:
        self.metrics = metrics = Metrics()
        with contextlib.ExitStack() as parts:
            # Ports first: a taken one must not leave a newly reserved disk behind.
            data = parts.enter_context(
                contextlib.closing(Listener(config.listen, "--listen", MAX_CONNECTIONS))
            )
            http = None
            if config.http:
                http = parts.enter_context(
                    contextlib.closing(Listener(config.http, "--http", MAX_HTTP_CONNECTIONS))
                )
            arena = parts.enter_context(contextlib.closing(Arena(config.host_bytes)))
            self.disk = Disk(config.disk, config.disk_bytes) if config.disk else None
            self.storage = Storage(config, arena, self.disk, metrics)
            self._parts = parts.pop_all()
        if self.disk:
            log.info("recovered %d entries from %s", len(self.disk.recovered), config.disk)
            self.disk.recovered = []
            if self.disk.damaged_headers:
                log.warning("skipped %d damaged headers, and what followed them", self.disk.damaged_headers)
                metrics.errors.labels("header").inc(self.disk.damaged_headers)
        metrics.registry.register(StorageCollector(self.storage))
        ProcessCollector(registry=metrics.registry)

        incarnation = secrets.token_hex(16)
        arena_socket = f"kvcairn-{incarnation}"
        shared = config.shared_memory and arena.share(arena_socket)
        welcome = wire.Welcome(max(wire.VERSIONS), incarnation, arena_socket if shared else "")
        self.address = data.address
        self.http_address = http.address if http else None
        data.serve(lambda connection: Session(connection, self.storage, metrics, welcome).run())
        if http:
            http.serve(lambda connection: Routes(connection, metrics.registry, data.address))

    def close(self) -> None:
        self._parts.close()
        self.storage.close(FLUSH_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
