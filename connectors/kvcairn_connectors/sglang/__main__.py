"""The self-check: proves a restore on this SGLang, model and hardware.

A prompt is answered from SGLang's own prefix cache, and then from kvcairn. Both replies must be the same.
"""

import argparse
import math
import os
import random
import secrets
import sys
import time
from typing import Any

import sglang
from sglang.srt.server_args import ServerArgs

from kvcairn_connectors.annotations import settings_from
from kvcairn_connectors.gates import Gate
from kvcairn_connectors.plugin import SGLANG_SWITCH
from kvcairn_connectors.replies import TOLERANCE, CheckedReply, distance
from kvcairn_connectors.sglang.internals.adding import flags_for
from kvcairn_connectors.sglang.internals.config import vocabulary_size

_PROMPT, _REPLY = 549, 16  # Past the 256 tokens below which SGLang asks no back end, and within a page.
_SAVE_SECONDS = 60


def _generate(engine: Any, prompt: list[int], salt: str) -> CheckedReply:
    settings = {"temperature": 0, "max_new_tokens": _REPLY, "ignore_eos": True}
    reply = engine.generate(
        input_ids=prompt, sampling_params=settings, return_logprob=True, top_logprobs_num=10, cache_salt=salt
    )
    about = reply["meta_info"]
    likeliest = [{token: value for value, token, *_ in step} for step in about["output_top_logprobs"]]
    return CheckedReply(reply["output_ids"], likeliest, about["cached_tokens"])


def _forget(engine: Any) -> bool:
    deadline = time.monotonic() + _SAVE_SECONDS
    while not engine.flush_cache().success:  # Refused while a store is under way.
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _check(engine: Any) -> tuple[bool, str]:
    salt, chance = secrets.token_hex(16), random.Random(0)
    words = range(100, min(20_000, vocabulary_size(engine.server_args)))
    prompt = chance.choices(words, k=_PROMPT)
    _generate(engine, prompt, salt)
    own = _generate(engine, prompt, salt)
    if not _forget(engine):
        return False, "nothing is proved, as SGLang would not empty its own cache."
    # The control also overwrites the prompt's slots, which could otherwise pass for loaded ones.
    control = _generate(engine, chance.choices(words, k=own.cached) + prompt[own.cached :], f"{salt} control")
    _forget(engine)
    restored = _generate(engine, prompt, salt)
    if not restored.cached:
        return False, "nothing was restored. Lines above that have kvcairn or `cache node` in them say why."
    off, control_off = (distance(reply, own, 0) for reply in (restored, control))
    seen = (
        f"{restored.cached} tokens were restored, where SGLang's own cache gave {own.cached}. "
        f"Log-probabilities differ from that by {off:.2g}, and with another context by {control_off:.2g}."
    )
    return restored.cached == own.cached and off < TOLERANCE * control_off < math.inf, seen


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m kvcairn_connectors.sglang", description=__doc__)
    parser.add_argument("--cache", default=os.environ.get("KVCAIRN_CACHE"), help="By default $KVCAIRN_CACHE.")
    parser.add_argument(
        "--direct", action="store_true", help="Check the linker, and not the HiCache back end."
    )
    ServerArgs.add_cli_args(parser)
    arguments = parser.parse_args()
    if not arguments.cache:
        parser.error("give the cache's address with --cache")
    os.environ[SGLANG_SWITCH] = "0"  # In a labelled pod, the flags are added here and not there.
    server_args = ServerArgs.from_cli_args(arguments)
    # Its salts are its own, so any name for the weights does.
    own = {
        "address": arguments.cache,
        "checked_version": sglang.__version__,
        "revision": "self-check",
        "timeout": 10,
    }
    try:
        settings = (
            settings_from("KVCAIRN_SGLANG_SETTINGS") | own | ({"direct": True} if arguments.direct else {})
        )
        flags = flags_for(server_args, ServerArgs.resolve_once, settings)
    except Gate as gate:
        print(f"FAILED: this engine is not cached. {gate}")
        return 1
    for name, value in (flags | {"hicache_storage_prefetch_policy": "wait_complete"}).items():
        setattr(server_args, name, value)
    engine = sglang.Engine(server_args=server_args)
    try:
        passed, seen = _check(engine)
    finally:
        engine.shutdown()
    print(f"{'Passed' if passed else 'FAILED'}: {seen}", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(_main())
