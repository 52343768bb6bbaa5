"""The answer to "what did it save me?", in words, for `status`, `top` and the dashboard."""

from collections.abc import Collection

from kvcairn.protocol.admin_messages import NodeState, savings_by_model, savings_of
from kvcairn.protocol.savings import WINDOW_MINUTES, Savings
from kvcairn_cli.common.output import rate, table

WINDOW = f"in the last {WINDOW_MINUTES} minutes"
HEADINGS = "MODEL TENANT PROMPT-TOKENS LOADED SHARE GPU-SAVED TTFT-HIT TTFT-MISS"


def duration(seconds: float | None) -> str:
    """What was not measured is a dash, and never a zero."""
    if not seconds:
        return "-"
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms" if seconds < 0.1 else f"{1000 * seconds:.0f} ms"
    return f"{seconds:,.1f} s" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def share(savings: Savings) -> str:
    # A load may fall into the window while its lookup does not.
    return rate(min(savings.loaded_tokens, savings.prompt_tokens), savings.prompt_tokens)


def headline(total: Savings) -> list[tuple[str, str, str]]:
    """Each figure's name, its value, and a remark."""
    return [
        (
            "Tokens loaded",
            f"{total.loaded_tokens:,}",
            f"{share(total)} of {total.prompt_tokens:,} in prompts",
        ),
        (
            "GPU time saved",
            duration(total.gpu_seconds),
            "no engine has timed a prefill this long"
            if total.loaded_tokens and not total.gpu_seconds
            else "of prefill, at the engines' measured rates",
        ),
        ("First token with a hit", duration(total.first_token_hit), f"mean of {total.with_hit.count:,}"),
        ("First token without", duration(total.first_token_miss), f"mean of {total.without_hit.count:,}"),
    ]


def rows(states: Collection[NodeState]) -> list[list[str]]:
    return [
        [
            *(each.model, each.tenant, f"{each.prompt_tokens:,}", f"{each.loaded_tokens:,}", share(each)),
            *map(duration, (each.gpu_seconds, each.first_token_hit, each.first_token_miss)),
        ]
        for each in savings_by_model(states)
    ]


def in_words(states: Collection[NodeState]) -> str:
    if not (by_model := rows(states)):
        return f"Nothing was saved {WINDOW}: no engine has looked up a prompt."
    lines = [f"  {name:23}{value:>12}  {remark}" for name, value, remark in headline(savings_of(states))]
    return "\n".join([f"Saved {WINDOW}", *lines, "", table(HEADINGS, by_model)])


def _figures(savings: Savings) -> dict[str, object]:
    names = "prompt_tokens loaded_tokens gpu_seconds first_token_hit first_token_miss misses"
    return {name: getattr(savings, name) for name in names.split()}


def as_object(states: Collection[NodeState]) -> dict[str, object]:
    by_model = [{"tenant": s.tenant, "model": s.model} | _figures(s) for s in savings_by_model(states)]
    return {"window_seconds": 60 * WINDOW_MINUTES, **_figures(savings_of(states)), "models": by_model}
