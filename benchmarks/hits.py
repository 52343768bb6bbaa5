"""Hit rates of both policies and the optimum at doubling capacities, and the error of the sizing advice.

python -m benchmarks.hits TRACE [--least-tokens N] [--sizes N] [--state-tokens N] [--plot FILE]
                                [--no-signals] [--as-vllm]
"""

import argparse
from pathlib import Path

import msgspec

from kvcairn.model import hashing
from kvcairn.model.identity import MAX_CANDIDATES
from kvcairn.model.signals import NO_SIGNALS, Signals
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Asked, Ended, Wrote
from kvcairn_cli.replay import plot
from kvcairn_cli.replay.offline import replay
from kvcairn_cli.replay.optimum import Optimum
from kvcairn_cli.replay.traces import Use, bytes_a_token, read_trace
from kvcairn_node.config import Eviction


def as_hybrid(uses: list[Use], state_tokens: int) -> list[Use]:
    """As a recurrent model would store it: with a state at the last whole page of each prompt."""
    changed: list[Use] = []
    ends: set[bytes] = set()
    for use in uses:
        if isinstance(use, Ended):
            changed.append(use)
            continue
        pages = hashing.split(use.chain)
        known = {at * use.page_tokens: hashing.digest(key) for at, key in enumerate(pages) if key in ends}
        if isinstance(use, Asked):
            changed.append(msgspec.structs.replace(use, recurrent=True, checkpoints=known))
        elif length := (len(pages) - 1) * use.page_tokens:
            size = use.page_bytes // use.page_tokens * state_tokens
            state = wire.Checkpoint(hashing.digest(pages[-1]), length, size, bytes(16))
            earlier = b"".join(list(known.values())[::-1][:MAX_CANDIDATES])
            changed.append(msgspec.structs.replace(use, recurrent=True, checkpoint=state, earlier=earlier))
            ends.add(pages[-1])
    return changed


def with_prompts_stored(uses: list[Use]) -> list[Use]:
    """Each prompt is also stored as soon as it comes, while its request runs."""
    changed: list[Use] = []
    token_bytes = bytes_a_token(uses)
    for use in uses:
        changed.append(use)
        if isinstance(use, Asked):
            shape = use.time, use.tenant, use.chain, use.page_tokens, use.recurrent
            size, signals = round(use.page_tokens * token_bytes), Signals(running=True)
            changed.append(Wrote(*shape, size, prompt_tokens=use.length, signals=signals))
    return changed


def without_signals(uses: list[Use]) -> list[Use]:
    return [
        msgspec.structs.replace(use, signals=NO_SIGNALS) if isinstance(use, Wrote) else use
        for use in uses
        if not isinstance(use, Ended)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, nargs="+")
    parser.add_argument("--least-tokens", type=int, default=512_000)
    parser.add_argument("--sizes", type=int, default=6)
    parser.add_argument(
        "--state-tokens", type=int, help="Give it states, each as large as so many tokens' KV."
    )
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--no-signals", action="store_true", help="Leave out finish reasons and sessions.")
    parser.add_argument("--as-vllm", action="store_true", help="Agents store as vLLM's connector does.")
    flags = parser.parse_args()
    uses = read_trace(flags.trace, stores_wait=flags.as_vllm)
    uses = with_prompts_stored(uses) if flags.as_vllm else uses
    uses = without_signals(uses) if flags.no_signals else uses
    uses = as_hybrid(uses, flags.state_tokens) if flags.state_tokens else uses
    sizes = [flags.least_tokens << doubling for doubling in range(flags.sizes)]
    capacities = {size: round(size * bytes_a_token(uses)) for size in sizes}
    runs = {p: {size: replay(uses, capacities[size], p, flags.as_vllm) for size in sizes} for p in Eviction}
    rates = {str(policy): [outcome.hit_rate for outcome in runs[policy].values()] for policy in Eviction}
    if not any(use.recurrent for use in uses if not isinstance(use, Ended)):
        optimum = Optimum(uses)
        rates["optimum"] = [optimum.hit_rate(capacities[size]) for size in sizes]

    print("    Tokens    LRU  Learned  Ratio  Optimum  Closed   Advice for 0.5x, 2x and 4x, in points off")
    for row, (size, outcome) in enumerate(runs[Eviction.LEARNED].items()):
        lru, others = runs[Eviction.LRU][size].hit_rate, runs[Eviction.LEARNED]
        off = [
            f"{100 * (estimate - others[other].hit_rate):+5.1f}"
            if (other := round(size * times)) in others
            else "    -"
            for times, estimate in outcome.estimates.items()
            if times != 1
        ]
        ratio = outcome.hit_rate / lru if lru else 1
        best = f"{rates['optimum'][row]:.1%}" if "optimum" in rates else "-"
        distance = rates["optimum"][row] - lru if "optimum" in rates else 0
        closed = f"{(outcome.hit_rate - lru) / distance:.0%}" if distance > 0.001 else "-"
        print(f"{size:10,} {lru:6.1%} {outcome.hit_rate:8.1%} {ratio:6.3f} {best:>8} {closed:>7}  ", *off)
    if flags.plot:
        flags.plot.write_text(plot.svg(sizes, rates))


if __name__ == "__main__":
    main()
