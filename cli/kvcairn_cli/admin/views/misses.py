"""Misses by cause, and the latest of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from kvcairn.interfaces.admin import Peer
from kvcairn.protocol import admin_messages
from kvcairn.protocol.admin_messages import savings_of
from kvcairn_cli.admin.remote import Remote
from kvcairn_cli.common.output import when

HEADINGS = "REQUEST TIME TENANT MODEL PROMPT HIT CAUSE"


def by_cause(states: Iterable[admin_messages.NodeState]) -> list[tuple[str, int]]:
    return Counter(savings_of(states).misses).most_common()


def recent(remote: Remote, most: int | None = None, peers: Sequence[Peer] = ()) -> list[dict[str, Any]]:
    """The latest first."""
    answers = remote.ask(admin_messages.Recall(), admin_messages.Recalled, peers=peers).values()
    lookups = sorted((past for answer in answers for past in answer.lookups), key=lambda past: -past.time)
    return [
        {
            "request_id": past.report.request_id,
            "time": past.time,
            "tenant": past.tenant,
            "model": past.report.space.model,
            "prompt_tokens": past.report.asked_tokens,
            "hit_tokens": past.report.leased.length,
            "cause": past.declined or past.cause,
        }
        for past in lookups[:most]
    ]


def row(miss: dict[str, Any]) -> list[object]:
    return list((miss | {"time": when(miss["time"])}).values())
