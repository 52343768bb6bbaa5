"""Loads from a node's disk, beside raw direct reads of a file next to it.

As `python -m benchmarks.peers.disk`, it shows what compression does to a disk with a pretrained model's KV.
"""

import argparse
import contextlib
import os
import pathlib
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

import kvcairn
from benchmarks.rig import free_port
from kvcairn.protocol import admin_messages
from kvcairn_cli.admin.remote import reach
from kvcairn_cli.bench import nodes
from kvcairn_cli.bench.cache import BenchTarget, CacheClient, only_shared_memory, restore, store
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
        offsets = iter(range(0, self.size, self._block))

        def read(_: int) -> None:
            for at in offsets:
                self._read(at, min(at + self._block, self.size))

        self.in_threads(read, range(self._depth))

    def _read(self, at: int, end: int) -> None:
        os.preadv(self._file, [self.payload.target.data[at:end]], at)


class CopyingReader(DirectReader):
    """Also copies each block on, as an engine does. That slows a disk that is itself a copy in memory."""

    def __init__(self, payload: Payload, folder: pathlib.Path) -> None:
        super().__init__(payload, folder)
        self._between = Payload(payload.number, self.size).source
        self.configure({"block": 4 * MIB, "depth": 8})

    def _read(self, at: int, end: int) -> None:
        os.preadv(self._file, [self._between.data[at:end]], at)
        self.payload.target[at:end] = self._between[at:end]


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
    return 5 * work.total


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
        copied = [load_path("raw_disk_copy", pool.add(CopyingReader, folder), "raw_disk")]
        return measure([*limit, copied, from_disk("shm"), from_disk("tcp")], rounds)


MODEL, MODEL_TOKENS, LONG_TOKENS = "openai-community/gpt2", 1024, 8192
DISK_BYTES = 512 * MIB


def _pretrained_kv() -> Any:
    """The model's bfloat16 KV for the start of our licence, repeated to `LONG_TOKENS`.

    Each page is compressed by itself, so the repeats gain nothing.
    """
    import torch
    import transformers

    text = (pathlib.Path(__file__).parents[2] / "LICENSE").read_text()
    words = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), truncation=True)
    with torch.no_grad():
        cache = transformers.AutoModel.from_pretrained(MODEL)(torch.tensor([words.input_ids])).past_key_values
    kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
    return kv.bfloat16().repeat(1, 1, 1, LONG_TOKENS // MODEL_TOKENS, 1)


@contextlib.contextmanager
def _reads_limited(folder: pathlib.Path, megabytes: int) -> Iterator[None]:
    """Put this process, and those that it starts, in a cgroup that reads so much a second from that disk."""
    if not megabytes:
        yield
        return
    root, device = pathlib.Path("/sys/fs/cgroup/blkio"), folder.stat().st_dev
    with contextlib.ExitStack() as stack:
        try:
            (own,) = re.findall(r"(?m)^\d+:blkio:/(.*)$", pathlib.Path("/proc/self/cgroup").read_text())
            (group := root / own / f"kvcairn-{os.getpid()}").mkdir()
            stack.callback(group.rmdir)
            limit = f"{os.major(device)}:{os.minor(device)} {megabytes * 10**6}"
            (group / "blkio.throttle.read_bps_device").write_text(limit)
            (group / "cgroup.procs").write_text(str(os.getpid()))
            stack.callback((group.parent / "cgroup.procs").write_text, str(os.getpid()))
        except (OSError, ValueError) as error:
            raise Failure(
                f"--read-limits needs root, cgroup v1 and an unpartitioned disk: {error}"
            ) from error
        yield


class FilledDisk:
    """A node's disk that has been offered twice what it holds, and then one long sequence."""

    def __init__(self, folder: pathlib.Path, kv: Any, *flags: str) -> None:
        layers, _, heads, _, head_size = kv.shape
        self._space = kvcairn.Space("gpt2@1", kvcairn.Layout(layers, heads, head_size, "bfloat16"))
        self._kv, self._folder = kv, folder
        self._flags = ("--host-memory", DISK_BYTES, "--disk", folder, "--disk-size", DISK_BYTES, *flags)
        count = 2 * DISK_BYTES * LONG_TOKENS // (kv.nbytes * MODEL_TOKENS)
        prompts = [np.full(MODEL_TOKENS, number + 1) for number in range(count)]
        self._prompts = [*prompts, np.zeros(LONG_TOKENS, np.int64)]
        self.store_speed, self.tokens = 0.0, 0

    def fill(self) -> Self:
        with self._started() as cache:
            started = time.monotonic()
            for prompt in self._prompts:
                store(cache, self._space, prompt, self._kv[..., : len(prompt), :], {})
            self.store_speed = cache.stats()["bytes_sent"] / (time.monotonic() - started)
        with self._started() as cache:
            self.tokens = sum(self._held(cache, prompt) for prompt in self._prompts)
        return self

    def _held(self, cache: kvcairn.Cache, prompt: Any) -> int:
        with cache.match(self._space, prompt) as hit:
            return hit.length

    @contextlib.contextmanager
    def _started(self) -> Iterator[kvcairn.Cache]:
        _evict_from_page_cache(self._folder)
        with start_node(*self._flags) as node, BenchTarget(node.address, "").connect(True) as cache:
            self._held(cache, [0])
            yield cache

    def load_speed(self) -> float:
        target = self._kv.new_zeros(self._kv.shape)
        with self._started() as cache:
            started = time.monotonic()
            restore(cache, self._space, self._prompts[-1], target)
            seconds = time.monotonic() - started
        if not target.equal(self._kv):
            raise Failure("the bytes are not those that were stored")
        return float(target.nbytes / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.disk", description=__doc__)
    parser.add_argument("--disk", type=pathlib.Path, default=".", help="a folder on the disk to read")
    parser.add_argument("--read-limits", nargs="+", type=int, default=[0], metavar="MB/S", help="0 is none")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    nodes.ignore_environment()
    kv = _pretrained_kv()
    with tempfile.TemporaryDirectory(prefix="kvcairn-", dir=arguments.disk) as name:
        folder = pathlib.Path(name)
        # The first limit's disk is loaded under the others too, to show where compression stops paying.
        disks = {"--no-compression": FilledDisk(folder / "plain", kv, "--no-compression").fill()}
        for number, limit in enumerate(arguments.read_limits):
            with _reads_limited(folder, limit):
                disks["by itself"] = FilledDisk(folder / str(number), kv).fill()
                speeds = [[disk.load_speed() for disk in disks.values()] for _ in range(arguments.rounds)]
            print(f"Reads {f'limited to {limit} MB/s' if limit else 'not limited'}:")
            medians = list(map(statistics.median, zip(*speeds, strict=True)))
            for (title, disk), speed in zip(disks.items(), medians, strict=True):
                held = f"{disk.tokens:,} tokens ({disk.tokens / disks['--no-compression'].tokens:.2f}x)"
                loads = f"loads {speed / 1e9:.2f} GB/s ({speed / medians[0]:.2f}x)"
                print(f"  {title:20} {held}, {loads}, stores {disk.store_speed / 1e9:.2f} GB/s", flush=True)
            disks.setdefault("as at the first limit", disks["by itself"])


if __name__ == "__main__":
    try:
        main()
    except Failure as error:
        sys.exit(f"benchmarks.peers.disk: {error}")
