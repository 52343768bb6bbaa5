"""A step that is replayed as a CUDA graph, as decoding is: beside transfers, and once they are over."""

import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.gpu.blocks import LLAMA_3_8B
from benchmarks.gpu.rank import start_rank
from benchmarks.gpu.rows import Findings, Row
from benchmarks.gpu.step import BYTES_A_SECOND, TOKENS, Step, beside, fell_behind

ROUNDS = 5


def _replayed(step: Step) -> Callable[[], None]:
    """Like an engine, it keeps one step queued behind the one that runs, with a plain kernel between them."""
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(), torch.cuda.Event()]
    counter = torch.zeros(1, device="cuda")
    step()
    with torch.cuda.graph(graph):
        for _ in range(4):
            step.forward()

    def replay() -> None:
        counter.add_(1)
        graph.replay()
        events[0].record()
        events.reverse()
        events[0].synchronize()

    return replay


def _plain_launches() -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            torch.ones(1, device="cuda")
            time.sleep(0.001)


def measure(rounds: int | None, rehearsal: bool) -> Findings:
    if rehearsal:
        yield "graph: there is nothing to rehearse without CUDA"
        return
    with start_rank(LLAMA_3_8B, TOKENS, "host", "cuda") as rank:
        yield f"graph: registration with CUDA: {rank.registration}"
        rank.store()
        replay, interval = _replayed(step := Step("cuda")), rank.blocks.size / BYTES_A_SECOND

        def timed(transfer: Callable[[], object] = lambda: None) -> tuple[float, float]:
            return beside(replay, transfer, interval)

        before = [timed()[0] for _ in range(1 + (rounds or ROUNDS))][1:]
        # The control comes last, as its harm stays.
        ways = {"stores": rank.store, "loads": rank.load, "plain launches (the control)": _plain_launches}
        for name, transfer in ways.items():
            during, paces, after = zip(*[(*timed(transfer), timed()[0]) for _ in before], strict=True)
            void = fell_behind(statistics.mean(paces), interval)
            yield Row(f"graph beside {name}", "ms", list(during), "alone", before, void=void)
            yield Row(f"graph after {name}", "ms", list(after), "alone", before)
        rank.blocks.compare()
        del step  # The graph reads its weights until here.
