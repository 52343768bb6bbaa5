"""Naming LoRA adapters by their content.

SGLang ends a request's extra key with its adapter's id, and hashes that key into every page. The id is random
or comes from a path, so it is replaced there with a name that changes exactly when the adapter does.
"""

import contextlib
import secrets
from pathlib import Path
from typing import Any

from blake3 import blake3

from kvcairn.util.weights import content_digest, weight_files
from kvcairn_connectors.gates import log

_ID_LETTERS = 32
_MARK = "lora"  # The start of a name, which has as many letters as an id.


def _folder(path: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if not Path(path).exists():
        with contextlib.suppress(ValueError):  # It is no name on the hub either.
            if isinstance(file := try_to_load_from_cache(path, "adapter_config.json"), str):
                return Path(file).parent
    return Path(path)


class AdapterNames:
    """The names of the adapters that SGLang has read from files. Any other keeps its random id."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._ids: dict[str, str] = {}

    def note(self, adapter: Any, read_after: float) -> None:
        """Name an adapter that SGLang has read, at some time after this one."""
        try:
            folder = _folder(adapter.lora_path)
            content = content_digest(folder)
            is_in_the_hubs_cache = not Path(adapter.lora_path).exists()  # Its files there never change.
            if not is_in_the_hubs_cache and any(f.stat().st_ctime > read_after for f in weight_files(folder)):
                raise OSError("its files have changed while it was loaded")
        except OSError as error:
            log.warning("kvcairn shares no KV of the adapter %s: %s", adapter.lora_name, error)
            content = secrets.token_hex(16)
        name = (_MARK + blake3(f"{content} {adapter.lora_name}".encode()).hexdigest())[:_ID_LETTERS]
        self._names[adapter.lora_id], self._ids[name] = name, adapter.lora_id

    def with_name(self, extra_key: str) -> str:
        return _with_ending(extra_key, self._names)

    def with_id(self, extra_key: str) -> str:
        return _with_ending(extra_key, self._ids)


def without_name(extra_key: str) -> str:
    """The key of a request with no adapter. Its client could have ended it with an adapter's name."""
    return f"{extra_key}." if extra_key[-_ID_LETTERS:].startswith(_MARK) else extra_key


def _with_ending(key: str, endings: dict[str, str]) -> str:
    ending = key[-_ID_LETTERS:]
    return key[:-_ID_LETTERS] + endings.get(ending, ending)
