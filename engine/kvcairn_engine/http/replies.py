"""OpenAI's response bodies."""

import secrets
import time
from itertools import accumulate
from typing import Any

from kvcairn_engine.http.bodies import Body, ChatBody
from kvcairn_engine.scheduling.generation import Generation, TokenStep

Json = dict[str, Any]


class Reply:
    """Formats one response, whole or in chunks."""

    def __init__(self, body: Body, model_name: str, tokenizer: Any) -> None:
        self._body = body
        self._chat = isinstance(body, ChatBody)
        self._tokenizer = tokenizer
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": self.id,
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        self._offsets: dict[int, int] = {}  # Of the next token in each choice's text.

    def count(self, index: int, generation: Generation) -> None:
        prompt = len(generation.request.prompt)
        self._completion_tokens += len(generation.tokens) - prompt
        if index % self._body.n == 0:  # A prompt counts once, however many choices it has.
            self._prompt_tokens += prompt
            self._cached_tokens += generation.cached_tokens

    def envelope(self, choices: list[Json], with_usage: bool) -> Json:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        return self._head | {"choices": choices, "usage": usage if with_usage else None}

    def choice(self, index: int, steps: list[TokenStep], finish_reason: str | None) -> Json:
        text = "".join(step.text for step in steps)
        choice: Json = {"index": index, "finish_reason": finish_reason, "logprobs": None}
        if not self._chat:
            choice["text"] = text
        elif not self._body.stream:
            choice["message"] = {"role": "assistant", "content": text}
        else:
            choice["delta"] = {"content": text} | ({} if index in self._offsets else {"role": "assistant"})
        offsets = list(accumulate((len(step.text) for step in steps), initial=self._offsets.get(index, 0)))
        self._offsets[index] = offsets.pop()
        if self._body.alternatives() is not None and steps:
            choice["logprobs"] = self._chat_logprobs(steps) if self._chat else self._logprobs(steps, offsets)
        if self._body.return_token_ids:
            choice["token_ids"] = [step.sample.token for step in steps]
        return choice

    def _token(self, token: int) -> str:
        return str(self._tokenizer.decode([token]))

    def _chat_logprobs(self, steps: list[TokenStep]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = self._token(token)
            return {
                "token": text,
                "logprob": logprob,
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        samples = [step.sample for step in steps]
        return {
            "content": [
                entry(s.token, s.logprob) | {"top_logprobs": [entry(*a) for a in s.alternatives]}
                for s in samples
            ]
        }

    def _logprobs(self, steps: list[TokenStep], offsets: list[int]) -> Json:
        samples = [step.sample for step in steps]
        return {
            "tokens": [self._token(s.token) for s in samples],
            "token_logprobs": [s.logprob for s in samples],
            "top_logprobs": [
                {self._token(t): p for t, p in [*s.alternatives, (s.token, s.logprob)]} for s in samples
            ],
            "text_offset": offsets,
        }
