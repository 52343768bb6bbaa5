"""Hit rates of both policies at doubling capacities, and how far a node's sizing advice is from them.

python -m benchmarks.hits TRACE [--least-tokens N] [--sizes N] [--state-tokens N] [--plot FILE]
"""

import argparse
from pathlib import Path

import msgspec

from kvcairn.model import hashing
from kvcairn.model.identity import MAX_CANDIDATES
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Asked
from kvcairn_cli.replay import plot
from kvcairn_cli.replay.offline import replay
from kvcairn_cli.replay.traces import Use, bytes_a_token, read_trace
from kvcairn_node.config import Eviction


def as_hybrid(uses: list[Use], state_tokens: int) -> list[Use]:
    """As a recurrent model would store it: with a state at the last whole page of each prompt."""
    changed: list[Use] = []
    ends: set[bytes] = set()
    for use in uses:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, nargs="+")
    parser.add_argument("--least-tokens", type=int, default=512_000)
    parser.add_argument("--sizes", type=int, default=6)
    parser.add_argument(
        "--state-tokens", type=int, help="Give it states, each as large as so many tokens' KV."
    )
    parser.add_argument("--plot", type=Path)
    flags = parser.parse_args()
    uses = read_trace(flags.trace)
    uses = as_hybrid(uses, flags.state_tokens) if flags.state_tokens else uses
    sizes = [flags.least_tokens << doubling for doubling in range(flags.sizes)]
    runs = {p: {size: replay(uses, round(size * bytes_a_token(uses)), p) for size in sizes} for p in Eviction}

    print("    Tokens    LRU  Learned  Ratio   Advice for 0.5x, 2x and 4x, in points off")
    for size, outcome in runs[Eviction.LEARNED].items():
        lru, others = runs[Eviction.LRU][size].hit_rate, runs[Eviction.LEARNED]
        off = [
            f"{100 * (estimate - others[other].hit_rate):+5.1f}"
            if (other := round(size * times)) in others
            else "    -"
            for times, estimate in outcome.estimates.items()
            if times != 1
        ]
        ratio = outcome.hit_rate / lru if lru else 1
        print(f"{size:10,} {lru:6.1%} {outcome.hit_rate:8.1%} {ratio:6.3f}  ", *off)
    if flags.plot:
        flags.plot.write_text(plot.svg(sizes, {p: [o.hit_rate for o in runs[p].values()] for p in Eviction}))


if __name__ == "__main__":
    main()
