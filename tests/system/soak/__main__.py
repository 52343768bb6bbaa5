"""Nodes with tenants, Redis under Sentinels, and eight clients, harmed in their own namespaces."""

import argparse
import contextlib
import itertools
import logging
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

from benchmarks.peers import isolation
from benchmarks.rig.load import TIMEOUT_SECONDS
from tests.system.soak.clients import Clients
from tests.system.soak.faults import FAULTS, MISTAKES, Faults
from tests.system.soak.servers import HOST_BYTES, MIB, Servers

OVERHEAD_BYTES = 256 * MIB
# From the manual: a load here has up to 3 MB, and a store waits 10 s on each of two nodes after its lookup.
DEADLINES = {"match": 1, "close": 1, "load": 1.1, "store_call": 0.1, "store": 22}
SCHEDULING_SECONDS = 0.25  # A dozen processes share the cores.
FAULT_SECONDS, CALM_SECONDS = (1, 3, 8, 15), 6
LEAST_HIT_RATE = 0.9
# From the third quarter of the run to the fourth.
MOST_GROWTH = {"memory": 4 * MIB, "descriptors": 6, "threads": 6}


def _usage(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    field = {name: int(number) for name, number in re.findall(r"(\w+):\s+(\d+)", status)}
    return {
        "memory": field["RssAnon"] << 10,  # An arena is not in it.
        "peak": field["VmHWM"] << 10,
        "threads": field["Threads"],
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }


def _soak(stack, seconds, chance, chosen):
    """Yields each requirement with whether it was met."""
    servers = Servers(stack, Path(stack.enter_context(tempfile.TemporaryDirectory(dir="build"))).absolute())
    clients = Clients(stack, servers)
    faults, nodes = Faults(stack, servers, chance), servers.all_nodes
    watched = {f"node {node.host.ip}": node.process.pid for node in servers.never_killed} | clients.pids
    samples, peak, done, longest, beside_mistakes = defaultdict(list), 0, Counter(), Counter(), Counter()
    time.sleep(CALM_SECONDS)
    started = time.monotonic()
    for fault in itertools.cycle(chosen):
        if time.monotonic() > started + seconds and fault in done:
            break
        with getattr(faults, fault)() as victim:
            during = clients.watch(chance.choice(FAULT_SECONDS))
        if fault in MISTAKES:
            beside_mistakes += during
        calm = Counter()
        for _ in range(CALM_SECONDS):
            calm += clients.watch(1)
            for name, pid in watched.items():
                samples[name].append(_usage(pid))
        rate, taken = clients.hit_rate(calm), clients.take_longest()
        faults.look_for_what_is_gone()
        done[fault] += 1
        longest |= taken
        peak = max(peak, *(_usage(node.process.pid)["peak"] for node in nodes))
        times = ", ".join(f"{name.removeprefix('longest_')} {value:.2f}" for name, value in taken.items())
        heap = _usage(nodes[0].process.pid)["memory"] / MIB
        event = f"{time.monotonic() - started:5.0f} s {fault:13} {victim:10}"
        print(f"{event}: then {rate:.0%} hits; {times}; {heap:.0f} MiB")

    time.sleep(CALM_SECONDS)
    print(
        f"{dict(done)}; {clients.total('turns'):.0f} turns, {clients.total('failed_loads'):.0f} failed loads"
    )
    rates = {"at the end": clients.hit_rate(clients.watch(CALM_SECONDS))}
    if MISTAKES & done.keys():
        rates["beside mistakes"] = clients.hit_rate(beside_mistakes)
    for when, rate in rates.items():
        yield f"{rate:.1%} of turns resume exactly {when}, in the worst group", rate > LEAST_HIT_RATE
    for count in ("wrong", "exceptions"):
        yield f"{count}: {clients.total(count):.0f}", not clients.total(count)
    yield from faults.requirements()
    shared = servers.sharing.metric("loaded_bytes_total", transport="shm")
    yield f"{shared / MIB:,.0f} MiB were loaded through shared memory", shared > 0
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
    parser = argparse.ArgumentParser(prog="python -m tests.system.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="in much less, memory has not settled")
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(4)), help="of the faults")
    parser.add_argument(
        "--faults", nargs="+", choices=FAULTS, default=FAULTS, help="each comes at least once"
    )
    arguments = parser.parse_args()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    isolation.enter()
    if not (isolation.is_isolated() and shutil.which("ip") and shutil.which("nsenter")):
        sys.exit("The soak needs iproute2, util-linux, and the right to `unshare --net --map-root-user`.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("kvcairn").setLevel(logging.ERROR)  # Outages are expected.
    os.makedirs("build", exist_ok=True)  # For the disks, as /tmp may be memory.
    print(f"seed {arguments.seed}")
    missed = 0
    with contextlib.ExitStack() as stack:
        seconds, chance = 60 * max(1, arguments.minutes), random.Random(arguments.seed)
        for requirement, met in _soak(stack, seconds, chance, arguments.faults):
            print("ok    " if met else "FAILED", requirement)
            missed += not met
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
