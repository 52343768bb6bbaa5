"""Which space a request is in. Files are read on another thread, never on the scheduler's."""

import dataclasses
import functools
import json
import secrets
import threading
from concurrent.futures import Future, wait
from typing import Any, Self

from kvcairn import Space
from kvcairn_connectors.gates import as_gate
from kvcairn_connectors.vllm.internals.config import describe, facts_of
from kvcairn_connectors.vllm.internals.layout.layers import Arrangement
from kvcairn_connectors.vllm.settings import ConnectorSettings
from kvcairn_connectors.weights import name_weights

# The engine's start waits this long for its weights to be hashed. After that it serves uncached meanwhile.
_START_SECONDS = 10


class Spaces:
    """An engine's base space, and its variants for adapters and salts."""

    def __init__(self) -> None:
        self._epoch = ""
        self._variant = functools.lru_cache(1024)(self._make_variant)
        self.base: Future[Space] = Future()

    def start(self, config: Any, settings: ConnectorSettings, arrangement: Arrangement) -> Self:
        """Begin to work out the base space, and wait a while for it."""
        arguments = config, settings, arrangement
        threading.Thread(target=self._make_base, args=arguments, name="kvcairn-weights", daemon=True).start()
        wait([self.base], _START_SECONDS)
        return self

    def _make_base(self, config: Any, settings: ConnectorSettings, arrangement: Arrangement) -> None:
        try:
            facts = facts_of(config)
            drafter = name_weights(facts.draft_weights, settings.revision) if facts.draft_weights else ""
            self.base.set_result(
                Space(
                    name_weights(facts.weights, settings.revision),
                    arrangement.layout,
                    arrangement.page_tokens,
                    draft=facts.draft_method and f"{facts.draft_method} {drafter}",
                    settings=describe(config) | {"layers": [arrangement.names, arrangement.details]},
                    strict=settings.histories == "strict",
                )
            )
        except Exception as error:  # noqa: BLE001
            self.base.set_exception(as_gate(error))

    def _make_variant(self, adapter: str | None, salt: str | None, extras: str, epoch: str) -> Space:
        salt = json.dumps([salt, epoch, *filter(None, [extras])]) if salt or epoch or extras else None
        return dataclasses.replace(self.base.result(), adapter=adapter, salt=salt)

    def of(self, adapter: str | None, salt: str | None, extras: str) -> Space:
        return self._variant(adapter, salt, extras, self._epoch)

    def start_afresh(self) -> None:
        """Move to a space of this engine's own, since nothing names its weights now."""
        self._epoch = secrets.token_hex(16)
