"""`kvcairn top`"""

import contextlib
import itertools
import sys
import time
from typing import Annotated, Any

import typer
from rich.live import Live
from rich.text import Text

from kvcairn.protocol.admin_messages import NodeState
from kvcairn.util.sizes import format_size
from kvcairn_cli.admin.remote import DEFAULT_CACHE, CacheAddress, Remote, reach
from kvcairn_cli.admin.status import fill
from kvcairn_cli.admin.views import savings
from kvcairn_cli.common.options import CaFile, CredentialFile, Failure, seconds_option
from kvcairn_cli.common.output import AsJson, print_json, printable, rate, table, unreachable, when
from kvcairn_cli.common.signals import clean_up_on_sigterm, until_stopped


def _rates(now: NodeState, before: NodeState | None) -> dict[str, Any]:
    """Each second's, since the last look or else since the node started."""
    if before and before.incarnation != now.incarnation:
        before = None
    seconds = max(1e-3, now.uptime_seconds - (before.uptime_seconds if before else 0))
    rates = {
        f"{n}_per_s": (count - (before.counters[n] if before else 0)) / seconds
        for n, count in now.counters.items()
    }
    return rates | {"state": now.progress.state, "tiers": now.tiers, "leases": now.leases}


def _screen(remote: Remote, states: dict[str, NodeState], nodes: dict[str, dict[str, Any]]) -> str:
    rows = [
        [
            address,
            node["state"],
            f"{node['lookups_per_s']:.1f}",
            rate(node["hit_tokens_per_s"], node["asked_tokens_per_s"]),
            format_size(round(node["loaded_bytes_per_s"])),
            format_size(round(node["received_bytes_per_s"])),
            f"{node['evictions_per_s']:.1f}",
            node["leases"],
            *(fill(node["tiers"].get(tier)) for tier in ("device", "host", "disk")),
        ]
        for address, node in nodes.items()
    ]
    lines = [
        savings.in_words(states.values()) + "\n" if states else "",
        printable(f"Cache {remote.name} at {when(time.time())}"),
        table("NODE STATE LOOKUPS/S MATCHED LOAD/S STORE/S EVICT/S LEASES DEVICE HOST DISK", rows),
    ]
    return "\n".join([*lines, *unreachable(remote.errors)])


def top(
    cache: CacheAddress = DEFAULT_CACHE,
    interval: Annotated[float, seconds_option("The time between looks.", 0.1, 86400)] = 1.0,
    count: Annotated[
        int | None,
        typer.Option(min=0, help="Looks to take; 0 for no end.  [default: 0 on a terminal, else 1]"),
    ] = None,
    as_json: AsJson = False,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Watch what the cache saves, and each node's traffic, live."""
    on_terminal = sys.stdout.isatty() and not as_json
    count = (0 if on_terminal else 1) if count is None else count
    clean_up_on_sigterm()  # Or the terminal's cursor stays hidden.
    with reach(cache, credential_file, ca_file, read_only=True) as remote, contextlib.ExitStack() as screen:
        last = remote.states()
        live = screen.enter_context(Live(auto_refresh=False)) if on_terminal else None
        stopped = screen.enter_context(until_stopped(interrupts=True))
        for _ in range(count) if count else itertools.count():
            if stopped(interval):
                break
            states = {}
            with contextlib.suppress(Failure):  # They may come back.
                states = remote.states()
            nodes, last = (
                {address: _rates(state, last.get(address)) for address, state in states.items()},
                last | states,
            )
            if as_json:
                saved = savings.as_object(states.values())
                print_json(
                    {"time": time.time(), "savings": saved, "nodes": nodes, "unreachable": remote.errors}
                )
            elif live:
                live.update(Text(_screen(remote, states, nodes), no_wrap=True), refresh=True)
            else:
                print(_screen(remote, states, nodes), flush=True)
