"""A trace against a running cache. Its whole pages become made-up tokens, with KV that follows from them."""

import time

import numpy as np
from numpy.typing import NDArray

import kvcairn
from kvcairn.protocol.admin_messages import Asked, Ended, Wrote
from kvcairn_cli.common.options import Failure
from kvcairn_cli.replay.offline import ReplayResult
from kvcairn_cli.replay.traces import Use

LEAST_TOKEN_BYTES = 8


def _tokens(use: Asked | Wrote) -> NDArray[np.uint32]:
    """Each page repeats the four words of its key."""
    words = np.frombuffer(use.chain, np.uint32).reshape(-1, 4)[1:]
    return words[:, np.arange(use.page_tokens) % 4].reshape(-1)


def _kv(tokens: NDArray[np.uint32], token_bytes: int) -> NDArray[np.uint8]:
    shape = (1, 2, 1, len(tokens), token_bytes // LEAST_TOKEN_BYTES)
    return np.broadcast_to(tokens[:, None], shape).copy().view(np.uint8)


def drive(uses: list[Use], cache: kvcairn.Cache, model: str, token_bytes: int, speed: float) -> ReplayResult:
    """One request at a time. With a `speed`, each waits for its time, divided by that."""
    layout = kvcairn.Layout(1, 1, token_bytes // LEAST_TOKEN_BYTES * 4, "uint8")
    sizes = {use.page_tokens for use in uses if not isinstance(use, Ended)}
    spaces = {size: kvcairn.Space(model, layout, size) for size in sizes}
    started, requests, asked, matched = time.monotonic(), 0, 0, 0
    for use in uses:
        if speed:
            time.sleep(max(0.0, started + (use.time - uses[0].time) / speed - time.monotonic()))
        if isinstance(use, Ended):
            cache.end_session(model + use.session.hex()).result()
            continue
        space, tokens = spaces[use.page_tokens], _tokens(use)
        if not isinstance(use, Asked):
            finish, session, keep = use.signals.finish, use.signals.session, use.signals.keep_seconds
            named = model + session.hex() if session else None
            kv = _kv(tokens, token_bytes)
            cache.store(
                space, tokens, kv, copy=False, finish=finish, session=named, keep_seconds=keep
            ).result()
            continue
        requests, asked = requests + 1, asked + use.length
        with cache.match(space, tokens) as hit:
            try:
                loaded, _ = hit.load()
            except kvcairn.LoadFailed:
                continue  # An engine would compute it again.
        if not np.array_equal(loaded, _kv(tokens[: hit.length], token_bytes)):
            raise Failure(f"request {requests} was given other bytes than were stored")
        matched += hit.length
    return ReplayResult(requests, asked, matched, {})
