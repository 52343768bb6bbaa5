"""Conversations that change vLLM replica at every turn, and what the connector costs when nothing is reused.

python -m benchmarks.replicas DIALOGUES [--dialogues N] [--turns N] [--rounds N]

It needs `make engines`. The model is a seeded Qwen3.5 on the tests' CPU shim. The dialogues give what users
and tools say, and the length of each reply; the model writes the replies.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import tempfile
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from benchmarks.rig import free_port, wait_for
from kvcairn_cli.common.processes import start_node
from kvcairn_cli.common.timing import Answer, ask
from kvcairn_cli.demo.command import SMOL
from kvcairn_cli.demo.dialogues import Dialogue, read_dialogues

ROOT = Path(__file__).parents[1]
PYTHON = str(ROOT / ".venv-vllm/bin/python")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | {
    "PYTHONPATH": os.pathsep.join(str(ROOT / part) for part in (".", "kernels", "client", "connectors")),
    "OMP_NUM_THREADS": "1",
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1"),
}
# As on a GPU, where a hybrid's block is made as large as its state.
BLOCK = ("--block-size", "512")
FINE = ("--prefix-match-unit", "16")
HELD_BACK = ("HeldBack", "tests.connectors.vllm.cpu.held_back")
REASONING_TOKENS = 64


class Turn(NamedTuple):
    said: list[int]
    reply_tokens: int


def connector(
    node: str, name: str = "KvcairnConnector", module: str = "kvcairn_connectors.vllm"
) -> list[str]:
    config = {"kv_connector": name, "kv_connector_module_path": module, "kv_role": "kv_both"}
    more = {"kv_connector_extra_config": {"address": node}}
    return ["--kv-transfer-config", json.dumps(config | more)]


@contextlib.contextmanager
def servers(model: str, *flags_of_each: list[str]) -> Iterator[list[str]]:
    def is_up(url: str, process: "subprocess.Popen[bytes]") -> bool:
        if process.poll() is not None:
            raise SystemExit(f"vLLM did not start: {process.args!r}")
        with contextlib.suppress(OSError):
            return bool(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health"))
        return False

    with contextlib.ExitStack() as stack:
        started = {}
        for flags in flags_of_each:
            command = [
                PYTHON,
                "-m",
                "tests.connectors.vllm.cpu.shim",
                "vllm.entrypoints.cli.main",
                "serve",
                model,
            ]
            command += ["--host", "127.0.0.1", "--port", port := str(free_port()), "--dtype", "float32"]
            command += ["--enforce-eager", "--max-model-len", "8192", "--kv-cache-memory-bytes", str(1 << 30)]
            command += ["--enable-prompt-tokens-details", "--no-async-scheduling", *flags]
            process = subprocess.Popen(
                command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            started[f"http://127.0.0.1:{port}"] = stack.enter_context(process)
            stack.callback(process.terminate)
        wait_for(lambda: all(itertools.starmap(is_up, started.items())), 600)
        yield list(started)


def complete(url: str, prompt: list[int], count: int, salt: str) -> Answer:
    return ask(
        url,
        "/v1/completions",
        {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "cache_salt": salt},
    )


def tokenise(dialogue: Dialogue, tokenizer: Any) -> list[Turn]:
    def words(message: dict[str, Any]) -> str:
        return str(message.get("content") or json.dumps(message.get("tool_calls")))

    turns = []
    for number, turn in enumerate(dialogue.turns):
        said = "".join(f"<|im_start|>{each['role']}\n{words(each)}<|im_end|>\n" for each in turn.said)
        text = "<|im_end|>\n" * bool(number) + said + "<|im_start|>assistant\n"
        turns.append(
            Turn(tokenizer.encode(text), len(tokenizer.encode(words(turn.reply))) if turn.reply else 20)
        )
    return turns


def converse(setups: dict[str, list[str]], dialogues: list[list[Turn]], reasoning: int) -> None:
    """Dialogues and setups take turns, so a conversation rests between its own, as it would for a user."""
    histories: list[list[int]] = [[] for _ in dialogues]
    answers: dict[str, list[Answer]] = defaultdict(list)
    new, differing = [], 0
    for step in range(max(map(len, dialogues))):
        for number, (turns, history) in enumerate(zip(dialogues, histories, strict=True)):
            if step >= len(turns):
                continue
            history += turns[step].said
            replies = {}
            for name in random.sample(list(setups), len(setups)):
                url = setups[name][(step + number) % len(setups[name])]
                answer = complete(url, history, reasoning + turns[step].reply_tokens, f"{name} {reasoning}")
                answers[name] += [answer] * bool(step)
                replies[name] = answer.tokens
            new += [len(turns[step].said)] * bool(step)
            differing += sum(reply != replies["Sticky routing"] for reply in replies.values())
            history += replies["Sticky routing"][reasoning:]
    context = statistics.mean(answer.prompt_tokens for answer in answers["Sticky routing"])
    print(f"\n{len(new)} later turns. Mean tokens: {context:.0f}, new {statistics.mean(new):.0f}.")
    print(f"{reasoning} tokens of reasoning are dropped. {differing} replies differ from sticky routing's.")
    for name in setups:
        computed = [answer.prompt_tokens - answer.cached_tokens for answer in answers[name]]
        low, median, high = statistics.quantiles(1000 * answer.token_seconds[0] for answer in answers[name])
        again = statistics.mean(computed) - statistics.mean(new)
        print(f"{name:32} {again:6.0f} recomputed, first token {median:5.0f} ms ({low:.0f} to {high:.0f})")


def without_reuse(model: str, node: str, rounds: int) -> None:
    """Processes differ in speed by themselves, so ours also gets requests that the connector passes over."""
    seconds: dict[str, list[list[float]]] = defaultdict(list)
    with servers(model, [*BLOCK], [*BLOCK], [*BLOCK, *connector(node, *HELD_BACK)]) as (
        plain,
        duplicate,
        ours,
    ):
        urls = {"no connector": plain, "no connector, again": duplicate, "passed over": ours, "kvcairn": ours}
        for order in itertools.islice(itertools.cycle(itertools.permutations(urls)), rounds + 1):
            prompt = random.choices(range(100, 40_000), k=1000)
            for name in order:
                seconds[name].append(complete(urls[name], prompt, 64, name).token_seconds)
    print("\nWith no reuse, 1,000 tokens in and 64 out")
    for title, token in (("first token", 0), ("whole request", -1)):
        print(f"{title}: {1000 * statistics.median(each[token] for each in seconds['no connector']):.0f} ms")
        for name, other in [*((name, "no connector") for name in list(urls)[1:]), ("kvcairn", "passed over")]:
            pairs = zip(seconds[name][1:], seconds[other][1:], strict=True)  # The first round warms up.
            low, median, high = statistics.quantiles(own[token] / theirs[token] - 1 for own, theirs in pairs)
            print(f"  {name} against {other}: {median:+.1%} ({low:+.1%} to {high:+.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="DIALOGUES")
    parser.add_argument("--dialogues", type=int, default=4)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=48)
    options, tokenizer = parser.parse_args(), transformers.AutoTokenizer.from_pretrained(SMOL)
    dialogues = [
        tokenise(each, tokenizer)[: options.turns]
        for each in read_dialogues(options.file)[: options.dialogues]
    ]
    with tempfile.TemporaryDirectory() as hybrid, start_node("--host-memory", "4Gi") as node:
        save = "from tests.connectors.vllm.cpu import shim, models\n"
        save += f"models.save_model('qwen3_5_text', {hybrid!r}, 0, {SMOL!r})"
        subprocess.run([PYTHON, "-c", save], env=ENVIRONMENT, check=True, capture_output=True)
        ours = [*BLOCK, *connector(node.address)]
        fine = [*BLOCK, *FINE, *connector(node.address, *HELD_BACK)]
        if dialogues:
            with servers(hybrid, [*BLOCK], [*BLOCK], ours, ours, fine, fine) as urls:
                setups = {
                    "No cache": urls[:2],
                    "Sticky routing": urls[:1],
                    "Prompt tails, fine unit": urls[4:],
                }
                setups |= {"kvcairn": urls[2:4], "kvcairn, fine unit": urls[4:]}
                for reasoning in (0, REASONING_TOKENS):
                    converse(setups, dialogues, reasoning)
        if options.rounds:
            without_reuse(hybrid, node.address, options.rounds)


if __name__ == "__main__":
    main()
