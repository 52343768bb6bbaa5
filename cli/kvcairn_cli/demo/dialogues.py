"""Dialogue files, in OpenAI's form or in ShareGPT's."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

from kvcairn_cli.common.json_files import for_each_item, for_each_value
from kvcairn_cli.common.options import Failure

log = logging.getLogger("kvcairn.demo")

Message = dict[str, Any]
BUILT_IN = Path(__file__).with_name("on_call.jsonl")

_LISTS = ("messages", "conversations", "conversation", "traj")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"
)


class Turn(NamedTuple):
    said: list[Message]  # Since the last reply.
    reply: Message | None  # What the history goes on with; None for the model's own.


class Dialogue(NamedTuple):
    number: int  # In its file, from 1.
    turns: list[Turn]
    tools: Any


def read_dialogues(path: Path) -> list[Dialogue]:
    """Those that have something to answer. A value may also be a list of dialogues."""
    dialogues: list[Dialogue] = []

    def take(value: Any) -> None:
        if isinstance(value, list) and not any(map(_is_message, value)):
            for_each_item(value, take)
        else:
            dialogues.append(_dialogue(len(dialogues) + 1, value))

    for_each_value(path, take)
    if not dialogues:
        raise Failure(f"{path} holds no dialogue")
    skipped = [dialogue.number for dialogue in dialogues if not dialogue.turns]
    if len(skipped) == len(dialogues):
        raise Failure(f"{path} has no message from a user or a tool, so there is nothing to answer")
    if skipped:
        log.warning(
            "skipping %d dialogue(s) with nothing to answer, first number %d", len(skipped), skipped[0]
        )
    return [dialogue for dialogue in dialogues if dialogue.turns]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _dialogue(number: int, value: Any) -> Dialogue:
    fields = value if isinstance(value, dict) else {"messages": value}
    if isinstance(fields.get("body"), dict):  # A request of an OpenAI batch.
        fields = fields["body"]
    messages = [_message(at, message) for at, message in enumerate(_listed(fields), 1)]
    if fields.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": fields["system"]})
    turns: list[Turn] = []
    said: list[Message] = []
    for message in messages:
        if message["role"] == "assistant" and _awaits_reply(said):
            turns.append(Turn(said, message if message.get("content") or message.get("tool_calls") else None))
            said = []
        else:
            said.append(message)
    if _awaits_reply(said):
        turns.append(Turn(said, None))
    return Dialogue(number, turns, _tools(fields))


def _listed(fields: dict[str, Any]) -> list[Any]:
    if lists := [fields[name] for name in _LISTS if isinstance(fields.get(name), list)]:
        return next(filter(None, lists), [])
    if isinstance(prompt := fields.get("prompt"), str):  # vLLM's custom data sets.
        return [{"role": "user", "content": prompt}]
    if "hash_ids" in fields:
        raise ValueError("this is a trace, which has no text: `kvcairn replay` reads it")
    raise ValueError('expected an object with a list of messages under "messages", "conversations" or "traj"')


def _message(number: int, given: Any) -> Message:
    """In OpenAI's form of today."""
    role = given.get("role", given.get("from")) if isinstance(given, dict) else None
    if not isinstance(role, str):
        raise ValueError(f'message {number} has no "role" or "from"')
    role = role.strip().lower()
    message: Message = {name: value for name, value in given.items() if name not in ("from", "value")}
    message["role"] = _SHAREGPT_ROLES.get(role, role)
    if message["role"] not in _ROLES:
        raise ValueError(f"message {number} has the role {role!r}, not one of {', '.join(_ROLES)}")
    if "value" in given:
        message.setdefault("content", given["value"])
    if call := message.pop("function_call", None):
        message["tool_calls"] = [{"type": "function", "function": call}]
    if (
        "content" not in message and message["role"] != "assistant"
    ):  # An empty reply asks for the model's own.
        raise ValueError(f'message {number} has no "content" or "value"')
    return message


def _tools(fields: dict[str, Any]) -> Any:
    tools = fields.get("tools") or fields.get("functions")
    if isinstance(tools, str):  # ShareGPT files have them as JSON within JSON.
        try:
            tools = json.loads(tools)
        except ValueError as error:
            raise ValueError(f'its "tools" are not JSON: {error}') from error
    if not tools:
        return None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError('its "tools" must be a list of objects')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _awaits_reply(said: list[Message]) -> bool:
    return any(message["role"] in ("user", "tool", "function") for message in said)
