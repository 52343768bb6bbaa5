"""`kvcairn node`"""

import contextlib
import logging
import resource
import signal
import threading
from functools import partial
from typing import Annotated

import typer

from kvcairn._address import parse_address
from kvcairn_cli.common import DiskDirectory, DiskSize, HostMemory, disk_bytes, parsed
from kvcairn_node.config import Config, WritePolicy, parse_size
from kvcairn_node.node import Node

log = logging.getLogger("kvcairn.node")

HTTP_PORT = 7481


def node(
    listen: Annotated[str, typer.Option(metavar="H:P", help="Where engines connect.")] = "127.0.0.1:7480",
    http: Annotated[
        str, typer.Option(metavar="H:P", help="Where metrics and probes are served.")
    ] = f"127.0.0.1:{HTTP_PORT}",
    host_memory: HostMemory = "1Gi",
    disk: DiskDirectory = None,
    disk_size: DiskSize = None,
    write_policy: Annotated[
        WritePolicy, typer.Option(help="When the disk gets its copy.")
    ] = Config.write_policy,
    hit_threshold: Annotated[
        int, typer.Option(min=1, help="Hits after which write-through-selective writes a conversation.")
    ] = Config.hit_threshold,
    max_checkpoints: Annotated[
        int, typer.Option(min=1, help="Checkpoints kept, in all tiers together.")
    ] = Config.max_checkpoints,
    lease_seconds: Annotated[
        float,
        typer.Option(min=0.1, max=3600, help="How long a hit that is not being read is kept for its reader."),
    ] = Config.lease_seconds,
    shared_memory: Annotated[
        bool, typer.Option(help="Let clients on this host map the host tier, read-only.")
    ] = True,
) -> None:
    """Run a cache node."""
    config = Config(
        listen=parsed("--listen", parse_address, listen),
        http=parsed("--http", partial(parse_address, default_port=HTTP_PORT), http),
        host_bytes=parsed("--host-memory", parse_size, host_memory),
        disk=disk,
        disk_bytes=disk_bytes(disk, disk_size),
        write_policy=write_policy,
        hit_threshold=hit_threshold,
        max_checkpoints=max_checkpoints,
        lease_seconds=lease_seconds,
        shared_memory=shared_memory,
    )
    # The usual soft limit of 1024 files is below a node's bound on connections.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    with Node(config) as running:
        log.info(
            "listening on %s, with metrics and probes at http://%s", running.address, running.http_address
        )
        while not stop.wait(0.2):  # A signal that another thread took is handled only when this one wakes.
            pass
        log.info("stopping")
