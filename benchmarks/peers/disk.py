"""Loads from a node's disk, beside raw direct reads of a file next to it."""

import contextlib
import os
import pathlib
import re
import tempfile
from dataclasses import replace

from benchmarks.rig import free_port
from kvcairn.protocol import admin_messages
from kvcairn_cli.admin.remote import reach
from kvcairn_cli.bench import nodes
from kvcairn_cli.bench.cache import BenchTarget, CacheClient, only_shared_memory
from kvcairn_cli.bench.client_pool import ClientPool
from kvcairn_cli.bench.limits import KIB, MIB
from kvcairn_cli.bench.rounds import Group, Path, load_path, measure
from kvcairn_cli.bench.tuning import tuned
from kvcairn_cli.bench.work import Payload, Work
from kvcairn_cli.bench.worker import BenchFailed, Client, Setting
from kvcairn_cli.common.options import Failure
from kvcairn_cli.common.processes import start_node


class DirectReader(Client):
    """`depth` threads keep as many reads of `block` bytes under way."""

    def __init__(self, payload: Payload, folder: pathlib.Path) -> None:
        super().__init__(payload)
        try:
            self._file = os.open(folder / f"raw{payload.number}", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        except OSError as error:
            raise BenchFailed(
                f"no direct I/O in {folder.parent} ({error.strerror}): give another --disk"
            ) from error
        os.posix_fallocate(self._file, 0, self.size)
        for at in range(0, self.size, 64 * MIB):
            os.pwrite(self._file, payload.source.data[at : at + 64 * MIB], at)
        os.fsync(self._file)

    def configure(self, setting: Setting) -> None:
        self._block, self._depth = setting["block"], setting["depth"]

    def load(self) -> None:
        target, offsets = self.payload.target.data[: self.size], iter(range(0, self.size, self._block))

        def read(_: int) -> None:
            for at in offsets:
                os.preadv(self._file, [target[at : at + self._block]], at)

        self.in_threads(read, range(self._depth))


class Reconnecting(CacheClient):
    def reconnect(self, target: BenchTarget, shared_memory: bool) -> None:
        """The match connects, so that this is not timed: an engine is connected already."""
        self._cache.close()
        self._cache = target.connect(shared_memory)
        self._cache.match(self._space, [0]).close()


def _evict_from_page_cache(folder: pathlib.Path) -> None:
    for path in filter(pathlib.Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bytes_read(target: BenchTarget) -> float:
    with reach(target.address, None, None) as remote:
        (measured,) = remote.ask(admin_messages.Measure(), admin_messages.Measured).values()
    return sum(
        map(float, re.findall(r'^kvcairn_disk_bytes_total\{direction="read"\} (\S+)', measured.metrics, re.M))
    )


def memory(work: Work) -> int:
    return 4 * work.total


def run(work: Work, rounds: int, parent: pathlib.Path) -> dict[str, Path]:
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvcairn-", dir=parent)))
        pool, running = (
            stack.enter_context(ClientPool(work.clients, work.size)),
            stack.enter_context(contextlib.ExitStack()),
        )
        target, room = (
            BenchTarget(f"127.0.0.1:{free_port()}", nodes.new_model()),
            nodes.host_bytes(work.total),
        )

        def restart() -> None:
            """The one way to an empty host tier that does not depend on the eviction policy."""
            running.close()
            _evict_from_page_cache(folder)
            flags = ("--host-memory", room, "--disk", folder / "node", "--disk-size", room)
            node = start_node(*flags, listen=target.address)
            running.callback(node.stop)
            node.wait_until_listening()

        restart()
        team = pool.add(Reconnecting, work, target, False)
        team.call("renew")
        team.call("store")

        def from_disk(way: str) -> Group:
            def before() -> None:
                restart()
                team.call("reconnect", target, way == "shm")
                team.call("wipe")
                if _bytes_read(target) >= work.total / 100:
                    raise Failure("the node read its disk before the load")

            def after() -> None:
                team.call("check")
                if _bytes_read(target) < work.total:
                    raise Failure("some bytes did not come from the disk")
                if way == "shm" and not only_shared_memory(team):
                    raise Failure("some bytes came over TCP")

            return [replace(load_path(f"disk_{way}_load", team, "raw_disk"), before=before, after=after)]

        raw = pool.add(DirectReader, folder)
        options = {"block": [4 * MIB, 256 * KIB, MIB, 16 * MIB], "depth": [4, 1, 2, 8, 16, 32]}
        limit = tuned(raw, options, lambda: [load_path("raw_disk", raw)], finalists=2)
        return measure([*limit, from_disk("shm"), from_disk("tcp")], rounds)
