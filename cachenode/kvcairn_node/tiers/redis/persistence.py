"""Making what one primary holds now outlast its restart, and a failover to any of its replicas."""

import contextlib
import time
from typing import Any

import redis

from kvcairn_node.tiers.redis.primary import Primary, raising

_POLL_SECONDS = 0.05
_WAIT_MILLISECONDS = 500  # Below the socket's timeout.
_WAITS_FOR_FSYNC = 4  # `appendfsync everysec` may take two seconds.


class NotPersisted(Exception):
    """Redis could not be made to keep what it holds."""


def persist(primary: Primary, replicas: int, deadline: float) -> None:
    """Wait until a primary's replicas and files have all that it holds.

    `replicas` is how many are known to stand by for it.
    """
    server: Any = primary.patient
    try:
        info = server.info()
    except redis.ResponseError as error:
        raise NotPersisted(f"it refuses INFO, so how it keeps its data is not known: {error}") from error
    if replicas := max(replicas, info.get("connected_slaves", 0)):
        while (have := _after_a_write(primary, "WAIT", replicas)) < replicas:
            _pause(deadline, f"only {have} of its {replicas} replicas have caught up")
    if info.get("aof_enabled"):
        _sync_log(primary, deadline)
    elif _may_have_a_snapshot(server, info):
        _write_file(server, "BGSAVE", "rdb_last_bgsave_status", deadline)


def _after_a_write(primary: Primary, *wait: object) -> Any:
    """Run WAIT or WAITAOF after a write, since they count only up to their own connection's last one."""
    write = ("SET", primary.own + b"persisted", "", "EX", 60)
    return raising(primary.exchange([write, (*wait, _WAIT_MILLISECONDS)]))[1]


def _sync_log(primary: Primary, deadline: float) -> None:
    """Get the append-only file onto its disk.

    WAITAOF came with Redis 7.2, and under `appendfsync no` it waits for ever.
    """
    with contextlib.suppress(redis.ResponseError):
        if any(_after_a_write(primary, "WAITAOF", 1, 0)[0] for _ in range(_WAITS_FOR_FSYNC)):
            return
    _write_file(primary.patient, "BGREWRITEAOF", "aof_last_bgrewrite_status", deadline)


def _may_have_a_snapshot(server: Any, info: dict[str, Any]) -> bool:
    """Whether a restart could load a snapshot.

    Redis loads any snapshot that it finds, also one made by hand or by a replica's first sync.
    """
    if any(info.get(name, 1) for name in ("rdb_saves", "rdb_last_load_keys_loaded", "sync_full")):
        return True
    if info.get("second_repl_offset", -1) >= 0:  # It was a replica.
        return True
    try:
        return bool(server.config_get("save").get("save", True))
    except redis.ResponseError:
        return True


def _write_file(server: Any, command: str, status: str, deadline: float) -> None:
    while True:
        _idle(server, deadline)  # A file that is being written may have been begun too early.
        try:
            server.execute_command(command)
            break
        except redis.ResponseError as error:
            if "in progress" not in str(error) and "child process is active" not in str(error):
                raise NotPersisted(f"it refuses {command}: {error}") from error
            _pause(deadline, "it is still writing an earlier file")
    if _idle(server, deadline).get(status) != "ok":
        raise NotPersisted(f"its {command} failed; see its log")


def _idle(server: Any, deadline: float) -> dict[str, Any]:
    while True:
        info: dict[str, Any] = server.info("persistence")
        busy = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled")
        if not any(map(info.get, busy)):
            return info
        _pause(deadline, "it is still writing its data to disk")


def _pause(deadline: float, why: str) -> None:
    if time.monotonic() > deadline:
        raise NotPersisted(why)
    time.sleep(_POLL_SECONDS)
