"""A step that launches its kernels from Python, alone and beside transfers at a steady rate."""

import contextlib
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from benchmarks.gpu.blocks import LLAMA_3_8B, shrunk
from benchmarks.gpu.rank import Rank, Tier, byte_counts, is_from_the_device, start_rank
from benchmarks.gpu.rows import Findings, Row, in_turn
from kvcairn_kernels.gpu_mover import GpuMover

ROUNDS = 15
BYTES_A_SECOND = 10e9
TOKENS = 4096  # Of Llama-3-8B in each transfer, which makes 19 transfers a second.
TRANSFERS = 6  # In each turn.
TARGET = 1.03
TIERS: dict[str, Tier] = {"loads": "host", "stores": "host", "device-tier loads": "device"}
COPIES = {"plain copies to the GPU": False, "plain copies to the host": True}  # What the bus alone costs.


class Turn(NamedTuple):
    milliseconds: float  # Of a step.
    pace: float
    counted: Counter[str]


class Step:
    """Like decoding without CUDA graphs: some 300 short kernels that read 1 GiB of weights, then a wait."""

    def __init__(self, device: str) -> None:
        layers, width = (32, 4096) if device == "cuda" else (2, 64)
        self._input = torch.randn(8, width, dtype=torch.bfloat16, device=device)
        self._weights = (
            torch.randn(layers, width, width, dtype=torch.bfloat16, device=device).div_(64).unbind()
        )

    def forward(self) -> torch.Tensor:
        hidden = self._input
        for weight in self._weights:
            update = (hidden * (hidden.square().mean(-1, keepdim=True) + 1e-6).rsqrt()) @ weight
            hidden = hidden + update * update.sigmoid()
        return hidden

    def __call__(self) -> None:
        self.forward().argmax().item()  # This waits for the step's own stream, and not for the transfers'.


def _plain_copy(size: int, to_the_host: bool, device: str) -> Callable[[], object]:
    near = torch.ones(size, dtype=torch.uint8, pin_memory=device == "cuda")
    far = torch.ones(size, dtype=torch.uint8, device=device)
    target, source = (near, far) if to_the_host else (far, near)
    if device != "cuda":
        return lambda: target.copy_(source)
    stream, done = torch.cuda.Stream(), torch.cuda.Event(blocking=True)
    # In pieces like ours, as the step's own copy of its result may have to wait for a whole one.
    pieces = list(zip(target.split(GpuMover.SLOT_BYTES), source.split(GpuMover.SLOT_BYTES), strict=True))

    def copy() -> None:
        with torch.cuda.stream(stream):
            for into, piece in pieces:
                into.copy_(piece, non_blocking=True)
            done.record()
        done.synchronize()

    return copy


def _paced(transfer: Callable[[], object], interval: float) -> float:
    """Returns the time for each transfer: the interval, or more if they fell behind."""
    started = time.perf_counter()
    for number in range(TRANSFERS):
        transfer()
        time.sleep(max(0, started + (number + 1) * interval - time.perf_counter()))
    return (time.perf_counter() - started) / TRANSFERS


def beside(
    step: Callable[[], object], transfer: Callable[[], object], interval: float
) -> tuple[float, float]:
    """The step's mean time, since a median would hide the steps that met a transfer; and the pace."""
    with ThreadPoolExecutor(1) as thread:
        started, steps, pace = time.perf_counter(), 0, thread.submit(_paced, transfer, interval)
        while not (steps and pace.done()):
            step()
            steps += 1
        return 1e3 * (time.perf_counter() - started) / steps, pace.result()


def _turn(step: Step, name: str, rank: Rank, interval: float) -> Turn:
    rank.blocks.renew() if name == "stores" else rank.blocks.poison()
    step()  # That is done after this.
    before = rank.cache.stats()
    timed = beside(step, rank.store if name == "stores" else rank.load, interval)
    counted = rank.cache.stats() - before
    if name == "stores":
        rank.load()
    rank.blocks.compare()
    return Turn(*timed, counted)


def fell_behind(pace: float, interval: float) -> str:
    return "the transfers fell behind" if pace > 1.02 * interval else ""


def _row(name: str, turns: list[Turn], alone: list[float], size: int, interval: float) -> Row:
    pace = statistics.mean(turn.pace for turn in turns)
    void = fell_behind(pace, interval)
    counted = sum((turn.counted for turn in turns), Counter[str]())
    if TIERS.get(name) == "device" and not is_from_the_device(counted):
        void = "the device tier did not serve them"
    notes = {"asked_gb_s": size / interval / 1e9, "reached_gb_s": size / pace / 1e9, "mib_each": size / 2**20}
    ours, target = [turn.milliseconds for turn in turns], TARGET if name in TIERS else None
    return Row(
        f"step beside {name}", "ms", ours, "alone", alone, None, target, notes | byte_counts(counted), void
    )


def measure(rounds: int | None, rehearsal: bool) -> Findings:
    device, groups, tokens = ("cpu", shrunk(LLAMA_3_8B), 256) if rehearsal else ("cuda", LLAMA_3_8B, TOKENS)
    size = tokens * sum(group.layers * group.kv_heads * 2 * group.head_size * 2 for group in groups)
    interval = 0.02 if rehearsal else size / BYTES_A_SECOND
    step, ranks, failures = Step(device), dict[str, Rank](), list[str]()
    turns: dict[str, list[Turn]] = {name: [] for name in ("alone", *TIERS, "alone again", *COPIES)}
    copies = {name: _plain_copy(size, to_the_host, device) for name, to_the_host in COPIES.items()}

    @contextlib.contextmanager
    def dropped_on_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception:  # noqa: BLE001 - The others are still measured.
            failures.append(f"{name}: {traceback.format_exc()}")
            del turns[name]

    with contextlib.ExitStack() as stack:
        for name, tier in TIERS.items():
            with dropped_on_error(name):
                rank = ranks[name] = stack.enter_context(start_rank(groups, tokens, tier, device))
                yield f"step beside {name}: registration with CUDA: {rank.registration}"
                rank.store()
                if tier == "device" and not rehearsal:
                    rank.load_until_on_the_device()
        for number in range(1 + (rounds or ROUNDS)):  # The first warms up.
            for name in in_turn(list(turns), number):
                with dropped_on_error(name):
                    turns[name].append(
                        _turn(step, name, ranks[name], interval)
                        if name in ranks
                        else Turn(*beside(step, copies.get(name, lambda: None), interval), Counter())
                    )
        if {"alone", "alone again"} <= turns.keys():
            alone, again = (
                [turn.milliseconds for turn in turns.pop(n)[1:]] for n in ("alone", "alone again")
            )
            yield Row("step alone again (the noise)", "ms", again, "alone", alone)
            yield from (_row(name, own[1:], alone, size, interval) for name, own in turns.items())
    if failures:
        raise RuntimeError("\n".join(failures))
