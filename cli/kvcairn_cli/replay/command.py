"""`kvcairn replay`"""

import secrets
from pathlib import Path
from typing import Annotated, Any

import typer

from kvcairn.protocol.admin_messages import Ended
from kvcairn.util.sizes import parse_size
from kvcairn_cli.bench import nodes
from kvcairn_cli.bench.cache import BenchTarget
from kvcairn_cli.common.options import CaFile, CredentialFile, Failure, file_option, parsed
from kvcairn_cli.common.output import AsJson, print_json, table
from kvcairn_cli.common.signals import clean_up_on_sigterm
from kvcairn_cli.replay import live, offline, plot
from kvcairn_cli.replay.optimum import Optimum
from kvcairn_cli.replay.traces import MOONCAKE_BLOCK_TOKENS, TimeUnit, Use, bytes_a_token, read_trace
from kvcairn_node.config import Config, Eviction
from kvcairn_node.index.allocation.extents import EXTENT_BYTES

_MOST_BYTES = ((1 << 32) - 1) * EXTENT_BYTES  # What one index can address.
_PLOTTED = (0.25, 0.5, 1, 2, 4)


def replay(
    context: typer.Context,
    trace: Annotated[
        list[Path],
        typer.Argument(
            readable=False, help="Mooncake, Bailian, LMCache, agentic or recorded files, or folders."
        ),
    ],
    capacity_tokens: Annotated[
        int | None, typer.Option(min=1, help="The cache's size in tokens of KV.")
    ] = None,
    capacity: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Or in bytes, for a recorded trace.")
    ] = None,
    policy: Annotated[Eviction, typer.Option(help="What is evicted first.")] = Config.policy,
    plot_file: Annotated[
        Path | None,
        file_option("Draw both policies from a quarter to four times the capacity, as SVG.", "--plot"),
    ] = None,
    block_tokens: Annotated[
        int,
        typer.Option(min=1, max=1 << 16, help="Tokens for each hash id; in a Bailian trace 16 by default."),
    ] = MOONCAKE_BLOCK_TOKENS,
    time_unit: Annotated[
        TimeUnit | None, typer.Option(help="Of the timestamps.  [default: ms for Mooncake, s for Bailian]")
    ] = None,
    cache: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Send it to these nodes, with made-up KV.")
    ] = None,
    token_bytes: Annotated[
        int, typer.Option(min=live.LEAST_TOKEN_BYTES, max=1 << 20, help="With --cache: KV for each token.")
    ] = 1024,
    speed: Annotated[
        float, typer.Option(min=0, help="With --cache: 1 is the trace's own pace, and 0 never waits.")
    ] = 1,
    as_json: AsJson = False,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Find a trace's hit rate, through a node's own index or against a running cache."""
    if [capacity_tokens, capacity, cache].count(None) != 2:
        raise Failure("give one of --capacity-tokens, --capacity and --cache")
    if cache is not None and (plot_file or policy != Config.policy):
        raise Failure(
            "--plot and --policy do not go with --cache, whose nodes have their own size and policy"
        )
    if plot_file and plot_file.suffix.lower() != ".svg":
        raise Failure(f"--plot writes SVG, so its file's name must end in .svg, not {plot_file.name!r}")
    if not (speed == 0 or speed >= 0.001):
        raise Failure(f"--speed must be 0, or at least 0.001, not {speed:g}")
    size = parsed("--capacity", parse_size, capacity) if capacity is not None else 0
    source = context.get_parameter_source("block_tokens")
    uses = read_trace(trace, block_tokens if source and source.name == "COMMANDLINE" else None, time_unit)
    if cache is not None:
        access = {"credential_file": credential_file, "ca_file": ca_file}
        target = BenchTarget(cache, f"kvcairn-replay@{secrets.token_hex(6)}", access)
        figures = _figures(_drive(uses, target, token_bytes, speed))
    else:
        if size and not any(use.tenant for use in uses):
            raise Failure("only a recorded trace has sizes in bytes: give --capacity-tokens")
        tokens = capacity_tokens or max(1, round(size / bytes_a_token(uses)))
        figures = _figures(_replay(uses, tokens, policy)) | {"capacity_tokens": tokens, "policy": policy}
        if plot_file:
            figures["curve"] = _draw(uses, tokens, plot_file)
    (print_json if as_json else _print)(figures)


def _replay(uses: list[Use], tokens: int, policy: Eviction) -> offline.ReplayResult:
    each = bytes_a_token(uses)
    if tokens * each > _MOST_BYTES:
        raise Failure(f"one index holds at most {int(_MOST_BYTES / each):,} of these tokens, not {tokens:,}")
    return offline.replay(uses, round(tokens * each), policy)


def _drive(uses: list[Use], target: BenchTarget, token_bytes: int, speed: float) -> offline.ReplayResult:
    nodes.require_answer(target)
    clean_up_on_sigterm()
    if speed:
        seconds = (uses[-1].time - uses[0].time) / speed
        length = f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"
        nodes.say(f"At --speed {speed:g} this takes {length}.")
    try:
        with target.connect(shared_memory=True) as client:
            return live.drive(uses, client, target.model, token_bytes, speed)
    finally:
        nodes.clean_up(target)


def _draw(uses: list[Use], tokens: int, file: Path) -> dict[str, Any]:
    capacities = [max(1, round(tokens * times)) for times in _PLOTTED]
    rates = {
        str(policy): [_replay(uses, size, policy).hit_rate for size in capacities] for policy in Eviction
    }
    if not any(use.recurrent for use in uses if not isinstance(use, Ended)):
        optimum, each = Optimum(uses), bytes_a_token(uses)
        rates["optimum"] = [optimum.hit_rate(round(size * each)) for size in capacities]
    try:
        file.write_text(plot.svg(capacities, rates))
    except OSError as error:
        raise Failure(f"cannot write {file}: {error.strerror}") from error
    return {"capacity_tokens": capacities, **rates}


def _figures(outcome: offline.ReplayResult) -> dict[str, Any]:
    return {"hit_rate": outcome.hit_rate, **outcome._asdict()}


def _print(figures: dict[str, Any]) -> None:
    line = "Hit rate {hit_rate:.1%}: {matched_tokens:,} of {input_tokens:,} tokens in {requests:,} requests."
    print(line.format(**figures))
    if others := [f"{rate:.1%} at {times}x" for times, rate in figures["estimates"].items() if times != 1]:
        print(f"A node would estimate {', '.join(others)} the capacity.")
    if curve := figures.get("curve"):
        columns = zip(*curve.values(), strict=True)
        rows = [[f"{tokens:,}", *(f"{rate:.1%}" for rate in rates)] for tokens, *rates in columns]
        print("\n" + table("TOKENS " + " ".join(list(curve)[1:]).upper(), rows))
