"""What the end of a request says about the next: the traits of a turn that comes with signals.

No finish reason means anything here. Each is only a class, whose returns are learnt like those of any trait.
"""

import math
import zlib

from kvcairn.model.signals import Signals
from kvcairn_node.index.eviction.hazard import TRAIT_VALUES, Hazard

# The reasons of OpenAI's and Anthropic's APIs, so that a client may pass on either.
_REASONS = {
    "tool_calls": 1,
    "tool_use": 1,
    "stop": 2,
    "end_turn": 2,
    "length": 3,
    "max_tokens": 3,
    "abort": 4,
}
_NAMED = 1 + max(_REASONS.values())
_KEEP, _QUANTITIES, _FIRST_ENDING, _ENDING, TRAITS = 0, 7, 8, 9, 12
_BAND_SECONDS = [4, 8, 16, 32, 64, 256, 1024]
# A hint to keep is taken to make a return this much likelier, until the traffic shows what it is worth.
_HINT_FACTOR = 4.0
# A conversation's pace is a running mean of log2 of its pauses: one after each ending, and at 0 one of all.
NO_PACES = bytes(TRAIT_VALUES)
_PACE_STEPS, _PACE_WEIGHT = 8, 0.25


def new_model() -> Hazard:
    model = Hazard(TRAITS, _QUANTITIES, _BAND_SECONDS)
    model.believe(_KEEP, _HINT_FACTOR)
    return model


def is_foretold(signals: Signals) -> bool:
    """Whether the signals say anything about the next turn."""
    return bool(signals.finish or signals.keep_seconds)


def octaves(value: float) -> int:
    return int(max(0, value)).bit_length()


def ending_in(finish_traits: bytes) -> int:
    return max(finish_traits[_FIRST_ENDING : _ENDING + 1], default=0) % TRAIT_VALUES


def paces_after(paces: bytes, ending: int, pause: float) -> bytes:
    """A conversation's paces once it has come back, so many seconds after this ending."""
    changed, steps = bytearray(paces), min(255, 1 + _PACE_STEPS * math.log2(1 + max(0.0, pause)))
    for at in {0, ending}:
        changed[at] = round(paces[at] + _PACE_WEIGHT * (steps - paces[at]) if paces[at] else steps)
    return bytes(changed)


def run_seconds_after(mean: float, seconds: float) -> float:
    """How long a conversation's requests run, once another has taken so many seconds."""
    return mean + _PACE_WEIGHT * (seconds - mean) if mean else seconds


def traits_of(
    signals: Signals,
    scope: bytes,
    generated: int,
    new: int,
    turns: int,
    pause: int,
    paces: bytes,
    before: int,
) -> bytes:
    """`new` is the prompt's new tokens, and `before` the ending of the turn before."""
    name, _, detail = signals.finish.partition(":")
    reason = _REASONS.get(name, 0)
    others = TRAIT_VALUES - _NAMED
    ending = reason if reason and not detail else _NAMED + zlib.crc32(signals.finish.encode()) % others
    quantities = [
        1 + octaves(signals.keep_seconds) if signals.keep_seconds else 0,
        int(2 * math.log2(1 + generated)),
        octaves(new),
        octaves(turns),
        pause,
        *(-(-2 * pace // _PACE_STEPS) for pace in (paces[ending], paces[0])),
    ]
    # A load test's requests are mostly first turns, and must not speak for a conversation that has come back.
    endings = (reason, 0, ending) if turns else (_NAMED + reason, ending, 0)
    # With the tenant among them, signals that do not come true count against whoever sends them.
    return bytes([*quantities, *endings, before, scope[0] % TRAIT_VALUES])
