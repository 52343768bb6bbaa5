"""`kvcairn node`"""

import contextlib
import ctypes
import gc
import logging
import math
import resource
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvcairn.util.address import parse_address, parse_addresses
from kvcairn.util.sizes import parse_size
from kvcairn_cli.common.options import (
    DiskDirectory,
    DiskSize,
    Failure,
    HostMemory,
    disk_bytes,
    file_option,
    parsed,
    seconds_option,
)
from kvcairn_cli.common.signals import STOP_SIGNALS, until_stopped
from kvcairn_cli.servers.s3_options import s3_config
from kvcairn_node.config import Config, Eviction, OnStop, WritePolicy
from kvcairn_node.node import Node
from kvcairn_node.server.tenants import parse_retention

log = logging.getLogger("kvcairn.node")

HTTP_PORT = 7481
_TRIM_SECONDS = 5.0


def _trim_heap() -> None:
    """Give free memory back to the system.

    glibc keeps what each thread once needed, and the node would creep towards its pod's limit.
    """
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def node(
    listen: Annotated[str, typer.Option(metavar="H:P", help="Where engines connect.")] = "127.0.0.1:7480",
    http: Annotated[
        str, typer.Option(metavar="H:P", help="Where metrics and probes are served.")
    ] = f"127.0.0.1:{HTTP_PORT}",
    host_memory: HostMemory = "1Gi",
    disk: DiskDirectory = None,
    disk_size: DiskSize = None,
    extra_disk: Annotated[
        list[Path] | None, file_option("One more disk of --disk-size. It may be repeated.", metavar="DIR")
    ] = None,
    compression: Annotated[
        bool, typer.Option(envvar="KVCAIRN_COMPRESSION", help="Compress wherever that costs loads nothing.")
    ] = True,
    shrink_disk: Annotated[
        bool,
        typer.Option("--shrink-disk", help="Drop what a smaller --disk-size or another set of disks costs."),
    ] = False,
    device_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The device tier's size, reserved on the first GPU.")
    ] = None,
    write_policy: Annotated[
        WritePolicy,
        typer.Option(help="When the disk gets its copy, or without one, the host tier below a device."),
    ] = Config.write_policy,
    policy: Annotated[Eviction, typer.Option(help="What is evicted first.")] = Config.policy,
    hit_threshold: Annotated[
        int, typer.Option(min=1, help="Hits after which write-through-selective writes a conversation.")
    ] = Config.hit_threshold,
    max_checkpoints: Annotated[
        int, typer.Option(min=1, help="Checkpoints kept for each tenant, in all tiers together.")
    ] = Config.max_checkpoints,
    lease_seconds: Annotated[
        float, seconds_option("How long a hit that is not being read is kept for its reader.", 0.1, 3600)
    ] = Config.lease_seconds,
    shared_memory: Annotated[
        bool | None,
        typer.Option(
            help="Let clients on this host map the host tier.  [default: with --tenants, only a ring each]"
        ),
    ] = None,
    shared_memory_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where clients in other containers ask for it.")
    ] = None,
    nixl: Annotated[
        bool,
        typer.Option("--nixl", help="Let ranks read through NIXL: no credential, no TLS."),
    ] = False,
    transfer_interface: Annotated[
        str,
        typer.Option(
            metavar="NAME", envvar="KVCAIRN_TRANSFER_INTERFACE", help="A second NIC, for large transfers."
        ),
    ] = "",
    peers: Annotated[
        str | None, typer.Option(metavar="H:P,...", help="The other nodes; this one may be among them.")
    ] = None,
    rebalance: Annotated[
        bool, typer.Option(envvar="KVCAIRN_REBALANCE", help="Move sequences to peers that are much emptier.")
    ] = True,
    surge: Annotated[
        bool,
        typer.Option(
            "--surge",
            envvar="KVCAIRN_SURGE",
            help="On SIGTERM, wait for the operator to add room if need be.",
        ),
    ] = False,
    zone: Annotated[str, typer.Option(help="Engines prefer the nodes of their own zone.")] = "",
    zone_file: Annotated[
        Path | None, file_option("Holds the zone, if --zone is not given.", envvar="KVCAIRN_ZONE_FILE")
    ] = None,
    retention: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Remove KV this long after it was computed.")
    ] = None,
    redis: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="KVCAIRN_REDIS", help="For the directory and the Redis tier."),
    ] = None,
    redis_password_file: Annotated[Path | None, file_option("Holds Redis's password.")] = None,
    redis_write_policy: Annotated[
        WritePolicy | None,
        typer.Option(help="When Redis and S3 get their copy.  [default: as --write-policy]"),
    ] = None,
    redis_tier: Annotated[bool, typer.Option(help="Without it, Redis holds only the directory.")] = True,
    s3: Annotated[
        str | None, typer.Option(metavar="URL", envvar="KVCAIRN_S3", help="The S3 tier: s3://BUCKET/PREFIX.")
    ] = None,
    s3_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", envvar="KVCAIRN_S3_SIZE", help="What it may hold, from all nodes."),
    ] = None,
    s3_endpoint: Annotated[
        str, typer.Option(metavar="URL", envvar="KVCAIRN_S3_ENDPOINT", help="Its server, if not AWS.")
    ] = "",
    s3_region: Annotated[
        str, typer.Option(metavar="NAME", envvar="KVCAIRN_S3_REGION", help="Its bucket's region.")
    ] = "",
    kept_purges: Annotated[
        bool,
        typer.Option(
            "--kept-purges",
            envvar="KVCAIRN_KEPT_PURGES",
            help="The operator keeps the purge rules; it sets this itself.",
        ),
    ] = False,
    tenants: Annotated[Path | None, file_option("Credentials and quotas, in TOML.")] = None,
    viewer_credential_file: Annotated[
        Path | None,
        file_option("Holds a credential that can only look.", envvar="KVCAIRN_VIEWER_CREDENTIAL_FILE"),
    ] = None,
    cache_wide_quotas: Annotated[
        bool,
        typer.Option(
            "--cache-wide-quotas",
            envvar="KVCAIRN_CACHE_WIDE_QUOTAS",
            help="A quota is for this node and its peers together.",
        ),
    ] = False,
    tls_cert: Annotated[Path | None, file_option("The certificate for both ports.")] = None,
    tls_key: Annotated[Path | None, file_option("Its key.")] = None,
    allow_plain_file: Annotated[
        Path | None,
        file_option("While it exists, clients may do without TLS.", envvar="KVCAIRN_ALLOW_PLAIN_FILE"),
    ] = None,
    ca_file: Annotated[
        Path | None, file_option("The authorities that peers' and Redis's certificates are from.")
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback even without --tenants.")
    ] = False,
    on_stop: Annotated[OnStop, typer.Option(help="What SIGTERM saves.")] = OnStop.AUTO,
    grace_seconds: Annotated[float, seconds_option("How long that may take.", most=86400)] = 25.0,
) -> None:
    """Run a cache node."""
    if write_policy != Config.write_policy and not (disk or redis or s3 or device_memory):
        raise Failure(f"--write-policy {write_policy} needs a tier to write to: give --disk, --redis or --s3")
    if extra_disk and not disk:
        raise Failure("--extra-disk needs --disk and --disk-size")
    if viewer_credential_file and not tenants:
        raise Failure("--viewer-credential-file needs --tenants: without that, everyone is an administrator")
    config = Config(
        listen=parsed("--listen", parse_address, listen),
        http=parsed("--http", partial(parse_address, default_port=HTTP_PORT), http),
        host_bytes=parsed("--host-memory", parse_size, host_memory),
        disk=disk,
        disk_bytes=disk_bytes(disk, disk_size),
        extra_disks=tuple(extra_disk or ()),
        shrink_disk=shrink_disk,
        compression=compression,
        device_bytes=parsed("--device-memory", parse_size, device_memory) if device_memory else 0,
        write_policy=write_policy,
        policy=policy,
        hit_threshold=hit_threshold,
        max_checkpoints=max_checkpoints,
        lease_seconds=lease_seconds,
        shared_memory=shared_memory,
        shared_memory_dir=shared_memory_dir,
        peers=tuple(parsed("--peers", parse_addresses, peers)) if peers else (),
        nixl=nixl,
        transfer_interface=transfer_interface,
        rebalance=rebalance,
        surge=surge,
        zone=zone,
        zone_file=zone_file,
        retention_seconds=math.inf
        if retention is None
        else parsed("--retention", parse_retention, retention),
        redis=redis,
        redis_password_file=redis_password_file,
        redis_write_policy=redis_write_policy,
        redis_tier=redis_tier,
        s3=s3_config(s3, s3_size, s3_endpoint, s3_region),
        kept_purges=kept_purges,
        tenants=tenants,
        viewer_credential_file=viewer_credential_file,
        cache_wide_quotas=cache_wide_quotas,
        tls_cert=tls_cert,
        tls_key=tls_key,
        allow_plain_file=allow_plain_file,
        ca_file=ca_file,
        allow_anonymous=allow_anonymous,
    )
    # The usual soft limit of 1024 files is below a node's bound on connections.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A lookup waits for the interpreter several times, and by default for 5 ms each.
    sys.setswitchinterval(0.0005)
    gc.disable()  # Reading a disk's table makes many objects and no cycles.
    with until_stopped() as stopped, Node(config).start() as running:
        gc.freeze()  # The index's columns live for ever, and a collection would walk them cell by cell.
        gc.enable()
        url = f"{'https' if tls_cert else 'http'}://{running.http_address}"
        log.info("listening on %s, with metrics and probes at %s", running.address, url)
        next_trim = 0.0
        while not stopped(0.2):  # A signal that another thread took is handled only when this one wakes.
            if time.monotonic() > next_trim:
                next_trim = time.monotonic() + _TRIM_SECONDS
                _trim_heap()
        log.info("stopping")
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # A second one does not wait.
        running.prepare_to_stop(on_stop, grace_seconds)
