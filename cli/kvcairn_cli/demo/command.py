"""Play dialogues against a real node and engine, beside an engine with no cache."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich.console import Console

from kvcairn_cli.common.options import Failure, file_option, require_engine
from kvcairn_cli.common.processes import Child, start_engine, start_node
from kvcairn_cli.common.signals import clean_up_on_sigterm
from kvcairn_cli.common.timing import EngineRefused, ask
from kvcairn_cli.demo.dialogues import BUILT_IN, Dialogue, Message, read_dialogues

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDED = "seeded-qwen3.5"
REPLY_TOKENS = 48
CHAT = "/v1/chat/completions"

_HEADINGS = "turn  prompt  reused  recomputed  first token  without cache  speed-up  output"


class Result(NamedTuple):
    model: str
    prompt_tokens: int
    cached_tokens: int
    ttft_cached_s: float
    ttft_cold_s: float
    same_output: bool

    def row(self, turn: int) -> str:
        recomputed = self.prompt_tokens - self.cached_tokens
        # With nothing reused, both engines did the same work, and their times differ only by chance.
        speed_up = f"{self.ttft_cold_s / self.ttft_cached_s:.1f}x" if self.cached_tokens else "-"
        return (
            f"{turn:4}  {self.prompt_tokens:6}  {self.cached_tokens:6}  {recomputed:10}  "
            f"{self.ttft_cached_s:9.3f} s  {self.ttft_cold_s:11.3f} s  {speed_up:>8}  "
            f"{'same' if self.same_output else 'DIFFERS'}"
        )


class DemoReport:
    """Progress goes to standard error, and so does the table when standard output is for JSON."""

    def __init__(self, as_json: bool) -> None:
        self._progress = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._table = sys.stderr if as_json else sys.stdout

    def say(self, line: str) -> None:
        print(line, file=self._table, flush=True)

    @contextlib.contextmanager
    def doing(self, what: str, brief: bool = False) -> Iterator[None]:
        if not (self._progress.is_terminal or brief):
            self._progress.print(f"{what} ...")
        with self._progress.status(what.replace("[", r"\[")):
            yield


class Stage:
    """A node, an engine that uses it, and an engine that does not."""

    def __init__(self, model: str, disk: Path, children: contextlib.ExitStack) -> None:
        self._model, self._disk, self._children = model, disk, children
        self.cold = children.enter_context(start_engine(model, "--no-cache"))
        self._start()
        self.cold.wait_until_listening()

    def _start(self) -> None:
        flags = ("--host-memory", "512Mi", "--disk", self._disk, "--disk-size", "1Gi")
        self._node = self._children.enter_context(start_node(*flags))
        self.cached: Child = self._children.enter_context(
            start_engine(self._model, "--cache", self._node.address)
        )
        self.cached.wait_until_listening()

    def restart(self) -> None:
        self.cached.stop()
        self._node.kill()
        self._start()


def _play(name: str, stage: Stage, dialogues: list[Dialogue], turns: int, report: DemoReport) -> list[Result]:
    results: list[Result] = []
    restart_at = turns // 2 or None
    for dialogue in dialogues:
        history: list[Message] = []
        for turn in dialogue.turns[: turns - len(results)]:
            if len(results) == restart_at:
                with report.doing("restarting the engine and the node", brief=True):
                    report.say("      engine stopped, node killed; both start again, with only the disk left")
                    stage.restart()
                restart_at = None
            history += turn.said
            body = {"messages": history, "tools": dialogue.tools, "max_tokens": REPLY_TOKENS}
            try:
                with report.doing(
                    f"turn {len(results) + 1} of {turns}, with the cache and without", brief=True
                ):
                    cached, cold = ask(stage.cached.url, CHAT, body), ask(stage.cold.url, CHAT, body)
            except EngineRefused as why:
                if not results and dialogue is dialogues[-1]:
                    raise Failure(f"{name} cannot play dialogue {dialogue.number}: {why}") from why
                report.say(f"      the rest of dialogue {dialogue.number} is skipped: {why}")
                break
            first_tokens = cached.token_seconds[0], cold.token_seconds[0]
            results.append(
                Result(
                    name,
                    cached.prompt_tokens,
                    cached.cached_tokens,
                    *first_tokens,
                    cached.tokens == cold.tokens,
                )
            )
            report.say(results[-1].row(len(results)))
            history.append(turn.reply or {"role": "assistant", "content": cached.text})
    return results


def _build_seeded(folder: Path) -> str:
    import transformers

    from kvcairn_engine.model.seeded import save_small_qwen

    transformers.logging.disable_progress_bar()
    try:
        save_small_qwen(SMOL, folder)
    except OSError as error:
        raise Failure(f"cannot build {SEEDED} with the tokenizer of {SMOL}: {error}") from error
    return str(folder)


def demo(
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="M", help=f"A model's name or folder; may be repeated.  [default: {SMOL} and {SEEDED}]"
        ),
    ] = None,
    dialogues: Annotated[
        Path | None, file_option("JSON or JSON lines of OpenAI's or ShareGPT's messages, gzipped or not.")
    ] = None,
    turns: Annotated[int, typer.Option(min=0, help="The most turns to play on each model; 0 for all.")] = 8,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Play an agent's dialogue with and without the cache, restarting engine and node half-way."""
    script = read_dialogues(dialogues or BUILT_IN)
    require_engine("kvcairn demo")
    clean_up_on_sigterm()
    report = DemoReport(as_json)
    available = sum(len(dialogue.turns) for dialogue in script)
    turns = min(turns or available, available)
    if turns < available:
        report.say(f"Playing the first {turns} of {available} turns; --turns 0 plays all.")
    results: list[Result] = []
    for name in model or [SMOL, SEEDED]:
        with (
            tempfile.TemporaryDirectory(prefix="kvcairn-demo-") as scratch,
            contextlib.ExitStack() as children,
        ):
            report.say(
                f"\n{name}"
                + (" (a hybrid with seeded weights: real state, nonsense text)" if name == SEEDED else "")
            )
            with report.doing("starting a node and two engines, and fetching the model if it is new"):
                source = _build_seeded(Path(scratch, "model")) if name == SEEDED else name
                stage = Stage(source, Path(scratch, "disk"), children)
            report.say(_HEADINGS)
            results += _play(name, stage, script, turns, report)
    reused, asked = sum(r.cached_tokens for r in results), sum(r.prompt_tokens for r in results)
    same = sum(result.same_output for result in results)
    report.say(f"\n{reused} of {asked} prompt tokens were reused; {same} of {len(results)} outputs matched.")
    if same < len(results):
        report.say("A cold run rounds differently, which can tip a close choice between two tokens.")
    if as_json:
        print(json.dumps({"turns": [result._asdict() for result in results]}))
