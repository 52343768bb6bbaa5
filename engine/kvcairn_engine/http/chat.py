"""From OpenAI-style messages to a prompt."""

import contextlib
import json
from typing import Any

from jinja2 import TemplateError

from kvcairn_engine.errors import BadRequest

Message = dict[str, Any]

CHARACTERS_A_TOKEN = 32  # Prose and code have about 4.
_OPEN_ENDED_CONTEXT = 1 << 18


def encode(tokenizer: Any, text: str, context: int | None, **options: Any) -> list[int]:
    """Tokenise a text. That takes many times its size in memory, so one that cannot fit is refused first."""
    if len(text) > (most := CHARACTERS_A_TOKEN * (context or _OPEN_ENDED_CONTEXT)):
        raise BadRequest(f"the prompt has {len(text)} characters, and this model's limit is {most}")
    return list(tokenizer.encode(text, **options))


def chat_prompt(
    tokenizer: Any,
    messages: list[Message],
    options: dict[str, Any],
    image_urls: list[Any] | None = None,
    context: int | None = None,
) -> tuple[list[int], int]:
    """The prompt's tokens, and how many of them come before the template's generation prompt.

    For a model that takes images, give `image_urls`, to which theirs are added.
    """
    if not tokenizer.chat_template:
        raise BadRequest("this model has no chat template: use /v1/completions")
    knows_tools = "tool_calls" in str(tokenizer.chat_template)
    messages = [
        _normalised(number, message, knows_tools, image_urls) for number, message in enumerate(messages)
    ]

    def render(add_generation_prompt: bool) -> list[int]:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )
        return encode(tokenizer, text, context, add_special_tokens=False)

    try:
        prompt, history = render(True), render(False)
    except (TemplateError, TypeError, ValueError) as error:
        raise BadRequest(f"the model's chat template refused these messages: {error}") from error
    differences = (
        at for at, (ours, theirs) in enumerate(zip(prompt, history, strict=False)) if ours != theirs
    )
    return prompt, next(differences, min(len(prompt), len(history)))


def _normalised(number: int, message: Message, knows_tools: bool, image_urls: list[Any] | None) -> Message:
    """A message as templates want it: text as its content, and a call's arguments as an object."""
    if not isinstance(message.get("role"), str):
        raise BadRequest(f"messages[{number}] has no role")
    if image_urls is not None:
        if message.get("tool_calls"):
            raise BadRequest(f"messages[{number}] has tool_calls, which a vision model is not given")
        return {"role": message["role"], "content": _parts(number, message.get("content"), image_urls)}
    content = _text(number, message.get("content"))
    if not isinstance(message.get("tool_calls") or [], list):
        raise BadRequest(f"the tool_calls of messages[{number}] must be a list")
    calls = [_call(number, call) for call in message.get("tool_calls") or []]
    plain = {name: value for name, value in message.items() if value is not None and name != "tool_calls"}
    if calls and knows_tools:
        return plain | {"content": content, "tool_calls": calls}
    # This template would drop the calls, and the model would see results of nothing.
    lines = [content, *(json.dumps(call["function"], ensure_ascii=False, sort_keys=True) for call in calls)]
    return plain | {"content": "\n".join(line for line in lines if line)}


def _parts(number: int, content: Any, image_urls: list[Any]) -> list[Message]:
    """A vision model's template wants parts, and leaves a place for each image."""
    parts = []
    for part in content if isinstance(content, list) else [{"text": content or ""}]:
        if isinstance(part, dict) and part.get("type") == "image_url":
            url = part.get("image_url")
            image_urls.append(url.get("url") if isinstance(url, dict) else url)
            parts.append({"type": "image"})
        else:
            parts.append({"type": "text", "text": _text(number, [part])})
    return parts


def _text(number: int, content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        return "\n".join(part["text"] for part in content)
    raise BadRequest(
        f"the content of messages[{number}] must be text or parts of text, as this model takes no other"
    )


def _call(number: int, call: Any) -> Message:
    if not isinstance(call, dict) or not isinstance(call.get("function"), dict):
        raise BadRequest(f"a tool call in messages[{number}] has no function")
    function = dict(call["function"])
    with contextlib.suppress(KeyError, TypeError, ValueError):
        function["arguments"] = json.loads(function["arguments"])
    return call | {"function": function}
