"""Why a hit went no further, for `kvcairn explain` and for the nodes' counts."""

from collections.abc import Iterable

from kvcairn.model.identity import SpaceInfo
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Loss, Traced


def is_miss(report: wire.Report) -> bool:
    """Whether a lookup counts as a miss.

    Less than a page behind a hit is only the prompt's tail, which no page could have held.
    """
    known = max(report.own_tokens, report.leased.length)
    return report.asked_tokens - known >= (report.space.page_tokens if known else 1)


def last_loss(traces: Iterable[Traced]) -> Loss | None:
    return max((loss for trace in traces for loss in trace.losses), key=lambda loss: loss.time, default=None)


def other_spaces(report: wire.Report, traces: Iterable[Traced]) -> list[SpaceInfo]:
    return [space for trace in traces for space in trace.spaces if space.digest != report.space.digest]


def cause_of(report: wire.Report, traces: list[Traced]) -> str:
    """The cause of a miss, from the nodes' answers to a `Trace` of it."""
    if report.leased.length == report.asked_tokens:
        return "complete"
    if report.reason == "timeout":
        return "timeout"
    if loss := last_loss(traces):
        return loss.cause
    if report.leased.other_history:
        return "another_history"
    if report.reason == "no_state":
        return "no_state"
    if report.unreachable:
        return "node_unreachable"
    if other_spaces(report, traces) and not report.leased.length and not report.paged_tokens:
        return "space_differs"
    return "never_stored"
