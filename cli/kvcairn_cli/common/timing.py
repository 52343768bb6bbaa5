"""A streamed request to an engine, timed as its client sees it."""

import http.client
import json
import time
from contextlib import closing
from typing import Any, NamedTuple

from kvcairn_cli.common.options import Failure


class EngineRefused(Failure):
    """The engine will not serve this request."""


class Answer(NamedTuple):
    """An engine's answer, with its times."""

    id: str
    text: str
    tokens: list[int]
    token_seconds: list[float]  # When each token came, from the start of the request.
    prompt_tokens: int
    cached_tokens: int


def ask(url: str, route: str, body: dict[str, Any]) -> Answer:
    """Send a request, with greedy sampling, so that two engines' answers can be compared."""
    body = body | {
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
    }
    text, tokens, seconds = "", list[int](), list[float]()
    try:
        with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=3600)) as connection:
            started = time.perf_counter()
            connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status == 400:
                raise EngineRefused(json.load(response)["error"]["message"])
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                arrived, chunk = time.perf_counter() - started, json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise Failure(chunk["error"]["message"])
                if usage := chunk.get("usage"):
                    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
                    return Answer(chunk["id"], text, tokens, seconds, usage["prompt_tokens"], cached)
                (choice,) = chunk["choices"]
                text += choice["delta"]["content"] if "delta" in choice else choice["text"]
                tokens += choice["token_ids"]
                seconds += [arrived] * len(choice["token_ids"])
    except (OSError, http.client.HTTPException) as error:
        raise Failure(f"the engine at {url} went away: {error}") from error
    raise Failure(f"the engine at {url} broke off its answer (HTTP {response.status})")
