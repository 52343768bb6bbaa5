"""Naming LoRA adapters by their content, and noticing one whose files are no longer what vLLM read."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kvcairn.util.weights import content_digest
from kvcairn_connectors.gates import Gate
from kvcairn_connectors.vllm.internals.requests import adapter_folder, settled_tokens
from kvcairn_connectors.weights import stamp


class Adapters:
    """The LoRA adapters in use, each by the path that requests give."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[Path, str]] = {}  # At first, from before vLLM read it.
        self._digests: dict[str, str] = {}
        self._paths: dict[int, str] = {}  # By an adapter's id.
        self._spoiled: set[int | str] = set()
        self._reader = ThreadPoolExecutor(1, "kvcairn-adapter")

    def note_load(self, lora: Any) -> None:
        """Record an adapter's files as vLLM is about to read them, which it waits for anyway."""
        self._note_use(lora)
        with contextlib.suppress(Exception):  # vLLM meets the same, and tells the client.
            self._stamp_first(lora.lora_path)
            self._reader.submit(self._read, lora)

    def name(self, lora: Any) -> Future[str]:
        self._note_use(lora)
        return self._reader.submit(self._read, lora)

    def _note_use(self, lora: Any) -> None:
        """Check an adapter's id against its path. vLLM knows an adapter by its id, and its KV by its path.

        If they part, neither can be trusted.
        """
        path = self._paths.setdefault(lora.lora_int_id, lora.lora_path)
        if path != lora.lora_path or lora.load_inplace:
            self._spoiled |= {lora.lora_int_id, path}

    def is_spoiled(self, lora: Any) -> bool:
        if lora and lora.lora_int_id in self._spoiled:
            self._spoiled.add(lora.lora_path)
        return bool(lora and lora.lora_path in self._spoiled)

    def watch_over(self, request: Any) -> Callable[[], bool | None]:
        """Whether the files are the same after a run's first step, for which a worker may read them."""
        lora, start, looks = request.lora_request, request.num_computed_tokens, list[Future[str]]()

        def is_sound() -> bool | None:
            if not looks and (not request.num_in_flight_tokens or settled_tokens(request) > start):
                looks.append(self.name(lora))
            if not (looks and looks[0].done()):
                return None
            return not (looks[0].exception() or self.is_spoiled(lora))

        return is_sound if lora else lambda: True

    def _stamp_first(self, path: str) -> tuple[Path, str]:
        if path not in self._stamps:
            folder = adapter_folder(path)
            self._stamps.setdefault(path, (folder, stamp(folder)))
        return self._stamps[path]

    def _read(self, lora: Any) -> str:
        path = lora.lora_path
        try:
            folder, before = self._stamp_first(path)
            if path not in self._digests:
                self._digests[path] = content_digest(folder)
                if stamp(folder) != before:
                    self._spoiled.add(path)
            elif path not in self._spoiled and (now := stamp(folder)) != before:
                self._stamps[path] = folder, now  # Perhaps only its owner or mode has changed.
                if content_digest(folder) != self._digests[path]:
                    self._spoiled.add(path)
        except OSError as error:
            raise Gate("adapter_unreadable", str(error)) from error
        return self._digests[path] + (" 3d" if lora.is_3d_lora_weight else "")

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)
