"""In vLLM's environment: an engine that times what `engine.Engine` asks of it over a pipe."""

import itertools
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import vllm

SAVE_SECONDS = 60
# Between turns, as no user answers at once. A save's last request to its node may still be under way.
PAUSE_SECONDS = 0.2
NUDGE = [1, 2, 3, 4]  # A prompt that only makes the engine take a step.


class Timed:
    def __init__(self, options: dict[str, Any]) -> None:
        self._llm, self._names = vllm.LLM(**options), map(str, itertools.count())

    def generate(self, prompts: list[list[int]], count: int) -> list[dict[str, Any]]:
        """All at once. Times are from the first request's start."""
        engine, replies = self._llm.llm_engine, dict[str, dict[str, Any]]()
        settings = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        started = time.perf_counter()
        for prompt in prompts:
            replies[name := next(self._names)] = {}
            engine.add_request(name, {"prompt_token_ids": prompt}, settings)
        while engine.has_unfinished_requests():
            outputs = engine.step()
            seconds = time.perf_counter() - started
            for output in outputs:
                reply, tokens = replies[output.request_id], output.outputs[0].token_ids
                if tokens:
                    reply.setdefault("first", seconds)
                if output.finished:
                    if len(tokens) != count:
                        raise RuntimeError(f"a reply ended early: {output.outputs[0].finish_reason}")
                    reply.update(last=seconds, tokens=list(tokens), cached=output.num_cached_tokens or 0)
        return list(replies.values())

    def forget(self) -> float:
        """Empties the GPU's own prefix cache, as if the next turn reached another replica.

        Returns how long saves still held blocks.
        """
        held = self._reset()
        time.sleep(PAUSE_SECONDS)
        self.generate([NUDGE], 1)  # A cache may leave the end of a save to the engine's next step.
        self._reset()
        time.sleep(0.02)
        return held

    def _reset(self) -> float:
        started = time.perf_counter()
        for attempt in itertools.count(1):
            if self._llm.reset_prefix_cache():  # Refused while a save has blocks.
                break
            if time.perf_counter() - started > SAVE_SECONDS:
                raise TimeoutError("the saves never let go of their blocks")
            time.sleep(0.005)
            if attempt % 200 == 0:
                self.generate([NUDGE], 1)
        return time.perf_counter() - started

    def sleep_and_wake(self) -> None:
        self._llm.sleep(1)
        self._llm.wake_up()

    def counters(self) -> dict[str, float]:
        """The connector's, and vLLM's count of preemptions."""
        counted = {}
        for metric in self._llm.get_metrics():
            if metric.name.startswith(("vllm:kvcairn_", "vllm:num_preemptions")) and getattr(
                metric, "value", 0
            ):
                labels = [
                    metric.labels[name] for name in ("gate", "reason", "result") if name in metric.labels
                ]
                name = metric.name.removeprefix("vllm:").removeprefix("kvcairn_")
                counted[":".join([name, *labels])] = round(metric.value, 2)
        return counted


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    try:
        engine = Timed(pipe.recv())
        pipe.send((None, ""))
        while True:
            method, arguments = pipe.recv()
            pipe.send((getattr(engine, method)(*arguments), ""))
    except Exception:  # noqa: BLE001
        pipe.send((None, traceback.format_exc()))


if __name__ == "__main__":
    main()
