"""The other caches' servers, and their paths. Where a setting matters, the fastest is found by trial."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.peers import isolation
from benchmarks.peers.clients.lmcache_client import LmCache, whole_chunks
from benchmarks.peers.clients.mooncake_client import Mooncake, Segment
from benchmarks.peers.clients.redis_client import RedisDirect, RedisPy
from benchmarks.rig import Redis, free_port, wait_for
from kvcairn_cli.bench.client_pool import ClientPool, Team
from kvcairn_cli.bench.limits import KIB, MIB
from kvcairn_cli.bench.rounds import Group, load_path, store_path
from kvcairn_cli.bench.tuning import CORES, parallel_counts, tuned
from kvcairn_cli.bench.work import Work
from kvcairn_cli.common.options import Failure

ROOT = Path(__file__).parents[3]
MOONCAKE, LMCACHE = ROOT / ".venv-mooncake", ROOT / ".venv-lmcache"
# Without the pool, each transfer opens a connection. The default slice is 64 KiB, a system call each.
MOONCAKE_TUNING = {"MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_TCP_SLICE_SIZE": str(8 * MIB)}


def why_not(peer: str) -> str:
    """Why a peer cannot run here, if it cannot."""
    if peer == "redis":
        there = Path(sys.executable).with_name("redis-server").exists()
        return "" if there else "install it with `make .venv/bin/redis-server`"
    if not (ROOT / f".venv-{peer}/.installed").exists():
        return f"install it with `make .venv-{peer}/.installed`"
    if peer != "mooncake":
        return ""
    if not isolation.is_isolated():
        return "it listens on every interface, and `unshare` could not make a network namespace here"
    if subprocess.run(
        [MOONCAKE / "bin/python", "-c", "import mooncake.store"], capture_output=True
    ).returncode:
        return "it does not import; on Debian, `apt-get install libibverbs1 libnuma1 libcurl4 liburing2`"
    return ""


def environment_with(**variables: str) -> dict[str, str]:
    paths = os.pathsep.join(str(ROOT / part) for part in ("", "cli", "client", "kernels", "connectors"))
    quiet = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LMCACHE_TRACK_USAGE": "false"}
    # Without cached bytecode, each client would compile torch anew.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return {**inherited, "PYTHONPATH": paths, **quiet, **variables}


def _serve(
    stack: contextlib.ExitStack, command: list[object], port: int, environment: dict[str, str]
) -> None:
    log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
    server = stack.enter_context(
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
    )
    stack.callback(server.terminate)  # Not killed, so that it removes its shared memory.

    def listens() -> bool:
        if server.poll() is not None:
            log.seek(0)
            raise Failure(f"{command[0]} did not start:\n{log.read()[-2000:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listens, 300)


def _tuned_values(name: str, team: Team, forget: Callable[[], object], **more: list[int]) -> list[Group]:
    options = more | {
        "value": [2 * MIB, 256 * KIB, 8 * MIB],
        "batch": [32 * MIB, 2 * MIB, 128 * MIB],
        "threads": parallel_counts(team.pool.count),
    }

    def paths() -> Group:
        return [
            store_path(f"{name}_store", team, forget, "raw_tcp"),
            load_path(f"{name}_load", team, "raw_tcp"),
        ]

    return tuned(team, options, paths, finalists=2)


def redis(stack: contextlib.ExitStack, pool: ClientPool, work: Work) -> list[Group]:
    # No persistence and no eviction. redis.conf advises I/O threads from four cores up, with one to spare.
    flags = ["--maxmemory", 0, "--io-threads", min(8, CORES - 1) if CORES >= 4 else 1]
    server = stack.enter_context(Redis(Path(stack.enter_context(tempfile.TemporaryDirectory())), *flags))

    def forget() -> None:
        # FLUSHALL would give the memory back to the kernel, and the next store would pay to fault it in.
        if keys := server.client.keys():
            server.client.delete(*keys)

    kinds = {"redis_py": RedisPy, "redis_direct": RedisDirect}
    return [
        g for name, kind in kinds.items() for g in _tuned_values(name, pool.add(kind, server.port), forget)
    ]


def mooncake_master(stack: contextlib.ExitStack) -> str:
    """Start one, and return its address."""
    port = free_port()
    # The program itself: the script of that name in bin would leave it behind when it is stopped.
    (program,) = MOONCAKE.glob("lib/*/site-packages/mooncake/mooncake_master")
    # A read that outlasts its lease fails, as one on a busy machine might.
    flags = [f"--rpc_port={port}", f"--metrics_port={free_port()}", "--default_kv_lease_ttl=120s"]
    _serve(stack, [program, *flags], port, environment_with(**MOONCAKE_TUNING))
    return f"127.0.0.1:{port}"


def mooncake(stack: contextlib.ExitStack, pool: ClientPool, work: Work) -> list[Group]:
    environment, python = environment_with(**MOONCAKE_TUNING), str(MOONCAKE / "bin/python")
    master = mooncake_master(stack)
    # It starts to evict at 90%.
    room = work.total * 5 // 4 + 256 * MIB
    segment = stack.enter_context(ClientPool(1, 0, python, environment)).add(Segment, master, room)
    team = stack.enter_context(ClientPool(work.clients, work.size, python, environment)).add(Mooncake, master)
    return _tuned_values("mooncake", team, lambda: segment.call("forget"), nice=[0, 1])


def _unlink_tensors(pids: list[int]) -> None:
    """LMCache's clients are killed, and would leave their shared memory behind."""
    for pid in pids:
        for file in Path("/dev/shm").glob(f"lmcache_kv_{pid}_*"):
            file.unlink(missing_ok=True)


def lmcache(stack: contextlib.ExitStack, pool: ClientPool, work: Work) -> list[Group]:
    """Both ways: the server copies into the engine's shared memory, or the engine out of the server's."""
    # torch's copies may use every core that the other clients leave.
    environment = environment_with(
        OMP_NUM_THREADS=str(max(1, CORES // work.clients)), LMCACHE_LOG_LEVEL="WARNING"
    )
    port = free_port()
    flags = (
        f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {free_port()} "
        # It starts to evict at 80%. Its memory is reserved at start, as a node's is, and as sharing it needs.
        f"--l1-size-gb {work.total * 1.35 / 2**30 + 0.1:.2f} --no-l1-use-lazy --eviction-policy LRU "
        # With the default of one worker, clients would take turns.
        f"--max-workers {work.clients} --supported-transfer-mode auto --shm-name kvcairn_bench_{os.getpid()}"
    )
    _serve(stack, [LMCACHE / "bin/lmcache", "server", *flags.split()], port, environment)
    own = stack.enter_context(ClientPool(work.clients, work.size, str(LMCACHE / "bin/python"), environment))

    def paths(mode: str) -> Group:
        team = own.add(LmCache, work, f"tcp://127.0.0.1:{port}", mode)
        stack.callback(_unlink_tensors, team.call("pid"))
        group = [
            store_path("lmcache_store", team, lambda: team.call("forget"), "memcpy"),
            load_path("lmcache_load", team, "memcpy"),
        ]
        for path in group:
            path.size, path.setting = work.clients * whole_chunks(work) * work.shape.token_bytes, mode
        return group

    return [paths("lmcache_driven"), paths("engine_driven")]


# Each with the copies of the payloads that its server and its own clients hold.
PEERS = {"redis": (redis, 1.3), "mooncake": (mooncake, 3.3), "lmcache": (lmcache, 5.4)}
