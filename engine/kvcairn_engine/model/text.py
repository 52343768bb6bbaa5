"""From tokens to the text that a client may see."""

from collections.abc import Sequence
from typing import Any

# A token's text can depend on those before it, through leading spaces and split characters.
_CONTEXT_TOKENS = 6
# No character has more bytes than this, so a longer run of broken ones is not worth waiting for.
_MOST_UNFINISHED_TOKENS = 4


class TextStream:
    """Turns tokens into text.

    It holds back half a character, and whatever may turn out to begin a stop string.
    """

    def __init__(self, tokenizer: Any, context: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._context = list(context[-_CONTEXT_TOKENS:])
        self._unfinished: list[int] = []
        self._held = ""

    @property
    def may_stop(self) -> bool:
        """Whether some of the tokens so far may yet be cut from the text."""
        return bool(self._stops and (self._held or self._unfinished))

    def add(self, token: int) -> str:
        self._unfinished.append(token)
        new = self._decode_unfinished()
        if new.endswith("\ufffd") and len(self._unfinished) <= _MOST_UNFINISHED_TOKENS:
            return ""
        self._context = (self._context + self._unfinished)[-_CONTEXT_TOKENS:]
        self._unfinished = []
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]

    def rest(self) -> str:
        """What was held back, once no more tokens will come."""
        return self._held + self._decode_unfinished()

    def _decode_unfinished(self) -> str:
        before, after = (
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in (self._context, self._context + self._unfinished)
        )
        return str(after[len(before) :])
