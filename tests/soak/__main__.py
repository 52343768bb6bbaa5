"""Three nodes, Redis and eight clients under kills, freezes and partitions, in their own namespaces."""

import argparse
import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import kvcairn
from benchmarks.load import TIMEOUT_SECONDS, Load
from benchmarks.peers import isolation
from benchmarks.rig import Redis, freeze, thaw
from kvcairn import _protocol as wire
from kvcairn._keys import Keys
from kvcairn_cli.processes import start_node
from kvcairn_node.index.hazard import ROWS
from tests.soak.network import Host, make_bridge
from tests.support import ATTENTION, Run

MIB = 1 << 20
HOST_BYTES, DISK_BYTES, OVERHEAD_BYTES = 128 * MIB, 512 * MIB, 256 * MIB
# From the manual: a load here has up to 3 MB, and a store waits 10 s on each of two nodes after its lookup.
DEADLINES = {"match": 1, "close": 1, "load": 1.1, "store_call": 0.1, "store": 22}
SCHEDULING_SECONDS = 0.25  # A dozen processes share the cores.
FAULT_SECONDS, CALM_SECONDS = (1, 3, 8, 15), 6
# From the third quarter of the run to the fourth.
MOST_GROWTH = {"memory": 4 * MIB, "descriptors": 6, "threads": 6}


class Node:
    def __init__(self, host, *flags):
        self.host, self.address = host, f"{host.ip}:7480"
        self._flags, self.tracebacks = flags, 0
        self.start()

    def start(self):
        self._child = start_node(*self._flags, listen=self.address, launcher=self.host.launcher)
        self._child.wait_until_listening()
        self.process = self._child.process

    def kill(self):
        self._child.kill()
        self.tracebacks += sum("Traceback" in line for line in self._child.log)
        self._child.log.clear()


def _usage(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    field = {name: int(number) for name, number in re.findall(r"(\w+):\s+(\d+)", status)}
    return {
        "memory": field["RssAnon"] << 10,  # An arena is not in it.
        "peak": field["VmHWM"] << 10,
        "threads": field["Threads"],
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }


@contextlib.contextmanager
def _fault(kind, victim, other, address):
    if kind == "kill":
        victim.kill()
        yield
        victim.start()
    elif kind == "freeze":
        freeze(victim.process)
        yield
        thaw(victim.process)
    elif kind == "lose a client":
        with Load(address, 1, varied=True) as doomed:
            yield
            doomed.kill()
    else:
        victim.host.cut_off() if kind == "cut off" else (victim.host.isolate(), other.host.isolate())
        yield
        victim.host.mend(), other.host.mend()


def _start(stack, folder):
    make_bridge()
    *hosts, redis_host = map(Host, range(2, 6))
    redis = stack.enter_context(
        Redis(folder, "--protected-mode", "no", ip=redis_host.ip, launcher=redis_host.launcher)
    )
    redis.host, nodes = redis_host, []
    (folder / "shared").mkdir()
    os.environ["KVCAIRN_SHARED_MEMORY_DIR"] = str(folder / "shared")
    for host, policy in zip(hosts, ("write-through", "write-back", "write-through-selective"), strict=True):
        flags = ["--host-memory", HOST_BYTES, "--disk", folder / host.ip, "--disk-size", DISK_BYTES]
        flags += ["--write-policy", policy, "--redis", redis.url, "--allow-anonymous"]
        flags += ["--peers", ",".join(host.ip for host in hosts)]
        nodes.append(Node(host, *flags, *["--shared-memory-dir", folder / "shared"] * (not nodes)))
        stack.callback(nodes[-1].kill)
    return nodes, redis


def _fill_history(node):
    """The policy remembers a fixed number of requests, which would otherwise take the whole run to arrive."""
    with kvcairn.connect(node.address, timeout=30) as cache:
        (run := Run(16)).store(cache, ATTENTION)
        (peer,), chain = cache._cluster.peers(30), b"".join(Keys(ATTENTION._info, run.tokens).chain)
        for _ in range(ROWS):
            peer.ask(wire.Match(chain, False, is_use=True), wire.Found)


def _hit_rate(load):
    before = sum(load.each("hits")), sum(load.each("turns"))
    time.sleep(CALM_SECONDS)
    return (sum(load.each("hits")) - before[0]) / max(1, sum(load.each("turns")) - before[1])


def _soak(stack, seconds, chance):
    """Yields each requirement with whether it was met."""
    nodes, redis = _start(
        stack, Path(stack.enter_context(tempfile.TemporaryDirectory(dir="build"))).absolute()
    )
    address = ",".join(node.address for node in nodes)
    _fill_history(nodes[0])
    load = stack.enter_context(Load(address, 8, varied=True))
    # The first node and the clients are never killed, since a restart would hide a leak.
    watched = {"node": nodes[0].process.pid} | {f"client {n}": pid for n, pid in enumerate(load.pids)}
    samples, peak, faults, longest = defaultdict(list), 0, Counter(), Counter()
    time.sleep(CALM_SECONDS)
    started = time.monotonic()
    for kind in itertools.cycle(["kill", "freeze", "cut off", "split", "lose a client"]):
        if time.monotonic() > started + seconds:
            break
        victim, other = chance.sample([*nodes[kind == "kill" :], redis], 2)
        with _fault(kind, victim, other, address):
            time.sleep(chance.choice(FAULT_SECONDS))
        rate, taken = _hit_rate(load), load.take_longest()
        faults[kind] += 1
        longest |= Counter(taken)
        peak = max(peak, *(_usage(node.process.pid)["peak"] for node in nodes))
        for name, pid in watched.items():
            samples[name].append(_usage(pid))
        times = ", ".join(f"{name.removeprefix('longest_')} {value:.2f}" for name, value in taken.items())
        heap = samples["node"][-1]["memory"] / MIB
        event = f"{time.monotonic() - started:5.0f} s {kind:13} {victim.host.ip}"
        print(f"{event}: then {rate:.0%} hits; {times}; {heap:.0f} MiB")

    time.sleep(CALM_SECONDS)
    turns, failed = (sum(load.each(count)) for count in ("turns", "failed_loads"))
    print(f"{dict(faults)}; {turns:.0f} turns, {failed:.0f} failed loads")
    yield f"{(rate := _hit_rate(load)):.1%} of turns resume exactly at the end", rate > 0.9
    for count in ("wrong", "exceptions"):
        yield f"{count}: {sum(load.each(count)):.0f}", not any(load.each(count))
    for call, timeouts in DEADLINES.items():
        most, taken = timeouts * TIMEOUT_SECONDS + SCHEDULING_SECONDS, longest[f"longest_{call}"]
        yield f"the longest {call} took {taken:.2f} s, of {most:.2f}", taken <= most
    yield (
        f"a node's peak is {(peak - HOST_BYTES) / MIB:.0f} MiB above its host tier",
        peak <= HOST_BYTES + OVERHEAD_BYTES,
    )
    yield from _flatness(samples)
    alive = sum(node.process.poll() is None for node in nodes)
    for node in nodes:
        node.kill()
    tracebacks = sum(node.tracebacks for node in nodes)
    yield f"{alive} nodes are up, and logged {tracebacks} tracebacks", alive == len(nodes) and not tracebacks


def _flatness(samples):
    for what, most in MOST_GROWTH.items():
        growths = {}
        for name, series in samples.items():
            values, quarter = [sample[what] for sample in series], max(1, len(series) // 4)
            # The median of each quarter, as what a call has in hand comes and goes.
            growths[name] = median(values[-quarter:]) - median(values[-2 * quarter : -quarter])
        name, second = sorted(growths, key=growths.get, reverse=True)[:2]
        worst = " and ".join(f"{growths[each]:,.0f} ({each})" for each in (name, second))
        yield f"{what} grew most by {worst}, of {most:,}", growths[name] <= most


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="in much less, memory has not settled")
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(4)), help="of the faults")
    arguments = parser.parse_args()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    isolation.enter()
    if not (isolation.is_isolated() and shutil.which("ip") and shutil.which("nsenter")):
        sys.exit("The soak needs iproute2, util-linux, and the right to `unshare --net --map-root-user`.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(line_buffering=True)
    os.makedirs("build", exist_ok=True)  # For the disks, as /tmp may be memory.
    print(f"seed {arguments.seed}")
    missed = 0
    with contextlib.ExitStack() as stack:
        for requirement, met in _soak(stack, 60 * max(1, arguments.minutes), random.Random(arguments.seed)):
            print("ok    " if met else "FAILED", requirement)
            missed += not met
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
