"""The self-check: proves a restore on this vLLM, model and hardware.

A reply is cut in two, and its second half is generated from the cache. That must be the uninterrupted reply.
"""

import math
import os
import random
import secrets
import sys
import time
from typing import Any

import vllm
from vllm.config import KVTransferConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvcairn_connectors.replies import TOLERANCE, CheckedReply, distance

_HALF = 16
_SAVE_SECONDS = 60


def _generate(
    llm: Any, prompt: list[int], count: int, salt: str, stop: list[int] | None = None
) -> CheckedReply:
    settings = vllm.SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, stop_token_ids=stop, logprobs=10, detokenize=False
    )
    (output,) = llm.generate([{"prompt_token_ids": prompt, "cache_salt": salt}], settings, use_tqdm=False)
    (reply,) = output.outputs
    likeliest = [{token: each.logprob for token, each in step.items()} for step in reply.logprobs]
    deadline = time.monotonic() + _SAVE_SECONDS
    while not llm.reset_prefix_cache() and time.monotonic() < deadline:  # Refused while a save has blocks.
        time.sleep(0.05)
    return CheckedReply(list(reply.token_ids), likeliest, output.num_cached_tokens or 0)


def _gates(llm: Any) -> list[str]:
    return [m.labels["gate"] for m in llm.get_metrics() if m.name == "vllm:kvcairn_gated_requests"]


def _staged_bytes(llm: Any) -> int:
    return sum(m.value for m in llm.get_metrics() if m.name == "vllm:kvcairn_staged_bytes")


def _check(llm: Any, at_a_stop_token: bool) -> tuple[bool, str]:
    config, salt, chance = llm.llm_engine.vllm_config, secrets.token_hex(16), random.Random(0)
    # Past a block, and ending within one.
    length = min(max(300, config.cache_config.block_size) + 37, config.model_config.max_model_len - 3 * _HALF)
    words = range(100, min(20_000, config.model_config.get_vocab_size()))
    prompt = chance.choices(words, k=length)
    whole = _generate(llm, prompt, 2 * _HALF, f"{salt} whole")
    cut = (
        max(at for at in range(_HALF) if not at_a_stop_token or whole.tokens[at] not in whole.tokens[:at]) + 1
    )
    ending = (2 * _HALF, salt, [whole.tokens[cut - 1]]) if at_a_stop_token else (cut, salt, None)
    if _generate(llm, prompt, *ending).tokens != whole.tokens[:cut]:
        return (
            False,
            "nothing is proved, as this engine gives two replies to one prompt even with no restore.",
        )
    # The control also overwrites the blocks of the first half, which could otherwise pass for loaded ones.
    second = prompt + whole.tokens[: cut + 1]
    control = _generate(llm, chance.choices(words, k=length) + second[length:], _HALF, f"{salt} control")
    staged = _staged_bytes(llm)
    restored = _generate(llm, second, _HALF, salt)
    if not restored.cached:
        return False, "nothing was restored. Lines above that start with kvcairn or `cache node` say why."
    off, control_off = (distance(reply, whole, cut + 1) for reply in (restored, control))
    is_exact, gates = restored.cached >= length + cut - 1, _gates(llm)
    seen = (
        f"{restored.cached} tokens were restored, {'exactly' if is_exact else 'in whole blocks'}"
        f"{''.join(f', under the gate {gate}' for gate in gates)}. Log-probabilities differ from the "
        f"uninterrupted run's by {off:.2g}, and with another context by {control_off:.2g}."
    )
    if _staged_bytes(llm) > staged:
        seen += " The CPU copied them, as the node's memory is not registered with CUDA, or not yet."
    is_close = off < TOLERANCE * control_off < math.inf
    return is_close and bool(is_exact or gates or config.speculative_config), seen


def _main() -> int:
    parser = FlexibleArgumentParser(prog="python -m kvcairn_connectors.vllm", description=__doc__)
    parser.add_argument(
        "weights", metavar="MODEL", help="As for `vllm serve`, whose engine flags work here too."
    )
    parser.add_argument("--cache", default=os.environ.get("KVCAIRN_CACHE"), help="By default $KVCAIRN_CACHE.")
    arguments = vllm.EngineArgs.add_cli_args(parser).parse_args()
    if not arguments.cache:
        parser.error("give the cache's address with --cache")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = (
        "1"  # Only then does the engine go on saving between calls.
    )
    arguments.model, arguments.disable_log_stats = arguments.weights, False
    engine = vllm.EngineArgs.from_cli_args(arguments)
    own = {
        "address": arguments.cache,
        "checked_version": vllm.__version__,
        "always_load": True,
        "timeout": 10,
    }
    engine.kv_transfer_config = KVTransferConfig(
        kv_connector="KvcairnConnector",
        kv_connector_module_path=__package__,
        kv_role="kv_both",
        kv_connector_extra_config=own
        | {"revision": "self-check"},  # Its salts are its own, so any name does.
    )
    llm = vllm.LLM.from_engine_args(engine)
    try:
        results = {"its limit": _check(llm, False), "a stop token": _check(llm, True)}
    finally:
        llm.llm_engine.engine_core.shutdown()  # Or this process can hang as it exits.
    for ending, (passed, seen) in results.items():
        print(f"{'Passed' if passed else 'FAILED'} for a reply that ends at {ending}: {seen}", flush=True)
    return 0 if all(passed for passed, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(_main())
