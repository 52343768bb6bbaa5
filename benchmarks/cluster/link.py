"""Loads and stores over a link with a rate, a delay and some loss, beside one connection on the same link.

python -m benchmarks.cluster.link [--gbits 10] [--delay-ms 1] [--loss 0.0001] [--congestion cubic]

The link is this process, between two TUN devices in network namespaces of its own, since not every kernel has
netem. It drops whole offloaded segments of up to 64 KiB.
"""

import argparse
import contextlib
import fcntl
import multiprocessing
import os
import random
import select
import statistics
import struct
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np

import kvcairn
from benchmarks.peers import isolation
from benchmarks.peers.cpu_ranks import TOKEN_BYTES, Rank, round_trip
from benchmarks.rig import wait_for
from kvcairn_cli.common.processes import start_node

NEAR, FAR = "10.78.0.1", "10.78.0.2"
MTU, HEADERS = 9000, 52  # Of IP and TCP, in each packet.
QUEUE_SECONDS = 0.005
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER, _CHECKSUMS_AND_TSO = 0x5001, 0x3


def _tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(device, _TUNSETOFFLOAD, _CHECKSUMS_AND_TSO)
    return device


def _relay(ends: tuple[int, int], bytes_a_second: float, delay: float, loss: float) -> None:
    """Each direction has the rate, half of the round trip's delay, and a queue that drops what overflows."""
    on_the_way, free_at = [deque[tuple[float, bytes]]() for _ in ends], [0.0, 0.0]
    while True:
        due = min((queue[0][0] for queue in on_the_way if queue), default=time.monotonic() + 1)
        ready = select.select(ends, [], [], max(0.0, due - time.monotonic()))[0]
        for side, queue in enumerate(on_the_way):
            with contextlib.suppress(BlockingIOError):
                for _ in range(16 * (ends[side] in ready)):
                    segment, now = os.read(ends[side], 1 << 17), time.monotonic()
                    packets = -(-len(segment) // MTU)
                    if free_at[side] < now + QUEUE_SECONDS and random.random() > loss * packets:
                        on_the_wire = len(segment) + (packets - 1) * HEADERS
                        free_at[side] = max(now, free_at[side]) + on_the_wire / bytes_a_second
                        queue.append((free_at[side] + delay / 2, segment))
            while queue and queue[0][0] <= time.monotonic():
                os.write(ends[1 - side], queue.popleft()[1])


def _lay_link(stack: contextlib.ExitStack, options: argparse.Namespace) -> list[str]:
    """Returns the launcher for the far side."""
    holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
    namespace = Path(f"/proc/{holder.pid}/ns/net")
    wait_for(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink())
    ends, far = (_tun("near"), _tun("far")), ["nsenter", f"--net={namespace}"]
    subprocess.run(["ip", "link", "set", "far", "netns", str(holder.pid)], check=True)
    for launcher, name, own, other in (([], "near", NEAR, FAR), (far, "far", FAR, NEAR)):
        commands = f"""link set lo up
            link set {name} mtu {MTU} txqueuelen 10000 up
            address add {own}/32 dev {name}
            route add {other} dev {name} congctl {options.congestion}"""
        subprocess.run([*launcher, "ip", "-batch", "-"], input=commands, text=True, check=True)
    shape = options.gbits * 1e9 / 8, options.delay_ms / 1e3, options.loss
    (relay := multiprocessing.get_context("fork").Process(target=_relay, args=(ends, *shape))).start()
    stack.callback(relay.kill)
    return far


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gbits", type=float, default=10)
    parser.add_argument("--delay-ms", type=float, default=1, help="Of a round trip.")
    parser.add_argument("--loss", type=float, default=1e-4, help=f"The share of packets of {MTU} bytes.")
    parser.add_argument("--congestion", default="cubic")
    parser.add_argument("--tokens", type=int, default=8192, help="Of Llama-3-8B.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    isolation.enter()
    if not isolation.is_isolated():
        sys.exit("this needs a network namespace of its own, which the system refuses")
    size = options.tokens * TOKEN_BYTES
    with contextlib.ExitStack() as stack:
        flags = "--host-memory", int(2.2 * size), "--allow-anonymous", "--no-shared-memory"
        node = stack.enter_context(
            start_node(*flags, listen=f"{FAR}:7480", launcher=_lay_link(stack, options))
        )
        node.wait_until_listening()
        for name, streams in (("striped", None), ("one connection", 1)):
            with kvcairn.connect(node.address, timeout=30, streams=streams) as cache:
                rank = Rank(cache, options.tokens, spare=0)
                rank.random = np.random.default_rng(streams or 0)  # Or the node would have these tokens.
                _, *rounds = (round_trip(cache, rank, options.tokens, n) for n in range(1 + options.rounds))
            load, store = (
                8e-9 * size / statistics.median(each[way] for each in rounds) for way in ("load", "store")
            )
            print(
                f"{name}: loads {load:.2f} Gb/s, {load / options.gbits:.0%} of the link;"
                f" stores {store:.2f} Gb/s, {store / options.gbits:.0%}"
            )


if __name__ == "__main__":
    main()
