"""Dialogue files: JSON lines of OpenAI-style messages under `messages` or `traj`."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from kvcairn_cli.common import Failure

Message = dict[str, Any]
BUILT_IN = Path(__file__).with_name("on_call.jsonl")

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined have a byte-order mark in the middle.


class Turn(NamedTuple):
    said: list[Message]  # Since the last reply.
    reply: Message | None  # What the history goes on with; None for the model's own.


class Dialogue(NamedTuple):
    turns: list[Turn]
    tools: Any


def read_dialogues(path: Path) -> list[Dialogue]:
    """A value may also span lines, as editors format it, and may be a list of dialogues."""
    text = _read_text(path)
    dialogues, decoder, at, line = list[Dialogue](), json.JSONDecoder(), 0, 1
    while (space := _SPACE.match(text, at)) and (start := space.end()) < len(text):
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
            several = isinstance(value, list) and not any(isinstance(v, dict) and "role" in v for v in value)
            dialogues += map(_dialogue, value if several else [value])
        except json.JSONDecodeError as error:
            raise Failure(f"{path}, line {line}: not JSON: {error}") from error
        except (ValueError, RecursionError) as error:
            raise Failure(f"{path}, line {line}: {error}") from error
        line += text.count("\n", start, at)
    if not dialogues:
        raise Failure(f"{path} holds no dialogue")
    return dialogues


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Failure(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise Failure(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _dialogue(value: Any) -> Dialogue:
    fields = value if isinstance(value, dict) else {"messages": value}
    messages = fields.get("messages") or fields.get("traj")
    if not isinstance(messages, list):
        raise ValueError('expected an object with a list of messages under "messages" or "traj"')
    turns: list[Turn] = []
    said: list[Message] = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f'message {number} has no "role"')
        message = message | {"role": message["role"].strip().lower()}
        if message["role"] not in _ROLES:
            raise ValueError(
                f"message {number} has the role {message['role']!r}, not one of {', '.join(_ROLES)}"
            )
        recorded = message.get("content") or message.get("tool_calls")
        if message["role"] == "assistant" and _awaits_reply(said):
            turns.append(Turn(said, message if recorded else None))
            said = []
        elif "content" in message or recorded:
            said.append(message)
        else:
            raise ValueError(f'message {number} has no "content"')
    if _awaits_reply(said):
        turns.append(Turn(said, None))
    if not turns:
        raise ValueError('no message has the role "user" or "tool", so there is nothing to answer')
    return Dialogue(turns, fields.get("tools"))


def _awaits_reply(said: list[Message]) -> bool:
    return any(message["role"] in ("user", "tool", "function") for message in said)
