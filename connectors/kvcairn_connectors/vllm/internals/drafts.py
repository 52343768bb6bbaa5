"""Where a recurrent state lies after speculative decoding.

A step leaves the state after its token n in the nth block from the running one. The convolution's inputs are
all in the running block, and the window for token n starts n places in. So the next step can go on from
whichever token was accepted last.
"""

from typing import Any, NamedTuple

from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

from kvcairn_connectors.vllm.internals.requests import settled_tokens


class _Tally(RequestSpecDecodeMetrics):
    """Follows a request's accepted drafts.

    vLLM drops the tokens past a stop without a trace, except in a request's statistics.
    """


def start_tally(request: Any, drafts: int) -> None:
    request.spec_decode_metrics = request.spec_decode_metrics or _Tally.new(drafts)


def end_tally(request: Any) -> None:
    if isinstance(request.spec_decode_metrics, _Tally):  # The client did not ask for it.
        request.spec_decode_metrics = None


def _accepted(request: Any) -> int:
    return sum(drafts * steps for drafts, steps in enumerate(request.spec_decode_metrics.histogram))


class LastStep(NamedTuple):
    """A request's latest step, as the scheduler last saw it."""

    scheduled: int
    drafts: int
    known: int  # The request's tokens then.
    accepted: int  # Of all its drafts then.
    in_flight: int

    @classmethod
    def seen(cls, request: Any, step: Any, before: "LastStep | None") -> "LastStep | None":
        name, in_flight = request.request_id, request.num_in_flight_tokens
        now = request.num_tokens, _accepted(request)
        if scheduled := step.num_scheduled_tokens.get(name):
            drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
            return cls(scheduled, drafts, *now, in_flight + scheduled)
        return before and cls(before.scheduled, before.drafts, *now, in_flight)


def last_state(request: Any, last: LastStep, block: int) -> tuple[int, int] | None:
    """For a request that has ended: the length to save, and which token of its last step that is."""
    if request.num_in_flight_tokens:
        # One more step is under way. It starts with the stop token, unless drafts beyond that were accepted.
        first = length = request.num_tokens
        none_dropped = request.num_tokens - last.known == 1 + _accepted(request) - last.accepted
        settled = settled_tokens(request)
        is_known = none_dropped and request.num_in_flight_tokens == last.scheduled and settled == first - 1
    else:
        first, length = last.known, request.num_tokens - 1
        is_known = last.in_flight == last.scheduled and 0 <= length - first <= last.drafts
    # Where a step reaches the end of a block, vLLM moves the states about.
    crosses = last.drafts and (first - 1) // block != (first + last.drafts) // block
    return (length, length - first) if is_known and not crosses else None


def roll_back(module: Any, running: int, accepted: int, token: int) -> None:
    """Make the running block hold the state after that token, as if it had been the step's only one."""
    convolution, recurrence = module.kv_cache
    inputs = convolution[running].T if is_conv_state_dim_first() else convolution[running]
    inputs[:-token] = inputs[token:].clone()
    recurrence[running] = recurrence[accepted]
