"""How long an engine would have taken to compute the tokens that it loaded."""

from collections import defaultdict, deque

_SAMPLES = 8
# From here on a pass's fixed cost is a small part of it.
_LONG_TOKENS = 1024


class PrefillRate:
    """An engine's measured speed of prefill.

    It errs low: it goes by the best recent rate, which no warm-up and no busy moment has slowed.
    """

    def __init__(self) -> None:
        # Tokens and seconds, by the octave of the tokens, so that many short prefills leave the long ones.
        self._samples = defaultdict[int, deque[tuple[int, float]]](lambda: deque(maxlen=_SAMPLES))

    def note(self, tokens: int, seconds: float) -> None:
        if tokens > 0:
            self._samples[tokens.bit_length()].append((tokens, seconds))

    def seconds_for(self, tokens: int) -> float:
        """The time that so many tokens would take.

        It is 0 if only far shorter prefills were measured, whose time is mostly overhead.
        """
        least = min(tokens / 2, _LONG_TOKENS)
        paces = (took / size for some in self._samples.values() for size, took in some if size >= least)
        return tokens * min(paces, default=0.0)
