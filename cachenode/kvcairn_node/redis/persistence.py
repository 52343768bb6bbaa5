"""Making what one primary holds now outlast its restart, and a failover to any of its replicas."""

import time
from typing import Any

import redis

_POLL_SECONDS = 0.05
_WAIT_MILLISECONDS = 500  # Below the socket's timeout.


class NotPersisted(Exception):
    pass


def persist(primary: Any, key: bytes, replicas: int, deadline: float) -> None:
    """`key` is one that this primary serves, and `replicas` how many are known to stand by for it."""
    try:
        info = primary.info()
    except redis.ResponseError as error:
        raise NotPersisted(f"it refuses INFO, so how it keeps its data is not known: {error}") from error
    if replicas := max(replicas, info.get("connected_slaves", 0)):
        while (have := _after_a_write(primary, key, "WAIT", replicas)) < replicas:
            _pause(deadline, f"only {have} of its {replicas} replicas have caught up")
    if info.get("aof_enabled"):
        _sync_log(primary, key, deadline)
    elif _may_have_a_snapshot(primary, info):
        _write_file(primary, "BGSAVE", "rdb_last_bgsave_status", deadline)


def _after_a_write(primary: Any, key: bytes, *wait: object) -> Any:
    """WAIT and WAITAOF count only up to their own connection's last write."""
    pipeline = primary.pipeline(transaction=False)
    pipeline.execute_command("SET", key, "", "EX", 60)
    pipeline.execute_command(*wait, _WAIT_MILLISECONDS)
    return pipeline.execute()[1]


def _sync_log(primary: Any, key: bytes, deadline: float) -> None:
    try:
        while not _after_a_write(primary, key, "WAITAOF", 1, 0)[0]:
            _pause(deadline, "its append-only file has not been synced")
    except redis.ResponseError:  # Before Redis 7.2.
        _write_file(primary, "BGREWRITEAOF", "aof_last_bgrewrite_status", deadline)


def _may_have_a_snapshot(primary: Any, info: dict[str, Any]) -> bool:
    """Redis loads any snapshot that it finds, also one made by hand or by a replica's first sync."""
    if any(info.get(name, 1) for name in ("rdb_saves", "rdb_last_load_keys_loaded", "sync_full")):
        return True
    if info.get("second_repl_offset", -1) >= 0:  # It was a replica.
        return True
    try:
        return bool(primary.config_get("save").get("save", True))
    except redis.ResponseError:
        return True


def _write_file(primary: Any, command: str, status: str, deadline: float) -> None:
    while True:
        _idle(primary, deadline)  # A file that is being written may have been begun too early.
        try:
            primary.execute_command(command)
            break
        except redis.ResponseError as error:
            if "in progress" not in str(error) and "child process is active" not in str(error):
                raise NotPersisted(f"it refuses {command}: {error}") from error
            _pause(deadline, "it is still writing an earlier file")
    if _idle(primary, deadline).get(status) != "ok":
        raise NotPersisted(f"its {command} failed; see its log")


def _idle(primary: Any, deadline: float) -> dict[str, Any]:
    while True:
        info: dict[str, Any] = primary.info("persistence")
        busy = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled")
        if not any(map(info.get, busy)):
            return info
        _pause(deadline, "it is still writing its data to disk")


def _pause(deadline: float, why: str) -> None:
    if time.monotonic() > deadline:
        raise NotPersisted(why)
    time.sleep(_POLL_SECONDS)
