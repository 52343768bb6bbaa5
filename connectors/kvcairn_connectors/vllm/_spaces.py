"""Which space a request is in. Files are read on other threads, never on the scheduler's."""

import dataclasses
import functools
import json
import secrets
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import vllm
from huggingface_hub import try_to_load_from_cache

from kvcairn import Space
from kvcairn._weights import content_digest, weight_files
from kvcairn_connectors.vllm._gates import Gate, as_gate
from kvcairn_connectors.vllm._settings import Settings
from kvcairn_connectors.vllm._vllm.layers import Arrangement

# The engine's start waits this long for its weights to be hashed. After that it serves uncached meanwhile.
_START_SECONDS = 10
_LOADERS_OF_THE_FOLDER = {
    *("auto", "hf", "pt", "mistral", "npcache", "safetensors", "fastsafetensors", "instanttensor"),
    *("bitsandbytes", "gguf", "runai_streamer", "sharded_state"),
}
_MODEL_FIELDS = (
    *("dtype", "quantization", "quantization_config", "disable_sliding_window"),
    *("model_impl", "model_class_overrides", "code_revision"),
)
_MEDIA_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")
_NOT_OF_THE_MODEL = ("_name_or_path", "_commit_hash", "transformers_version")


def _name_weights(model: Any, loader: str, revision: str) -> str:
    if loader == "dummy" and not revision:
        raise Gate("weights", "they are random: for a benchmark, name them with the setting `revision`")
    if revision:
        return f"{model.model_weights or model.model}@{revision}"
    if model.model_weights or loader not in _LOADERS_OF_THE_FOLDER:
        raise Gate("weights", "they are not in a folder or on the hub: name them with the setting `revision`")
    try:
        if Path(model.model).exists():
            return f"local@{content_digest(Path(model.model))}"
    except OSError as error:
        raise Gate("weights", f"{error}: name them with the setting `revision`") from error
    commit = getattr(model.revision, "resolved", None)
    if not commit and isinstance(
        file := try_to_load_from_cache(model.model, "config.json", None, model.revision), str
    ):
        commit = Path(file).parent.name
    if not commit:
        raise Gate("weights", f"the commit of {model.model} is not known: give it as the setting `revision`")
    return f"{model.model}@{commit}"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items() if name not in _NOT_OF_THE_MODEL}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | str | None) else str(value)


def _describe(config: Any, arrangement: Arrangement) -> dict[str, Any]:
    model = config.model_config
    described = {
        "engine": f"vllm {vllm.__version__}",
        "config": model.hf_config.to_dict(),
        "load_format": config.load_config.load_format,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "layers": [arrangement.names, arrangement.details],
        **{name: getattr(model, name) for name in _MODEL_FIELDS},
        **{name: getattr(model.multimodal_config, name, None) for name in _MEDIA_FIELDS},
    }
    if any(f'"{rope}"' in json.dumps(_plain(described["config"])) for rope in ("longrope", "su", "dynamic")):
        described["max_model_len"] = model.max_model_len  # It chooses their frequencies.
    if lora := config.lora_config:
        described["lora"] = lora.lora_dtype, lora.target_modules, lora.enable_tower_connector_lora
    return dict(_plain(described))


class Spaces:
    def __init__(self, config: Any, settings: Settings, arrangement: Arrangement) -> None:
        self._epoch = ""
        self._adapters: dict[str, tuple[Path, object, str]] = {}  # By the path that requests give.
        self._paths: dict[int, str] = {}  # By an adapter's id.
        self._spoiled: set[int | str] = set()
        self._readers = ThreadPoolExecutor(1, "kvcairn-adapter")
        self._variant = functools.lru_cache(1024)(self._make_variant)
        self.base: Future[Space] = Future()
        arguments = config, settings, arrangement
        threading.Thread(target=self._make_base, args=arguments, name="kvcairn-weights", daemon=True).start()
        wait([self.base], _START_SECONDS)

    def _make_base(self, config: Any, settings: Settings, arrangement: Arrangement) -> None:
        try:
            loader, draft = config.load_config.load_format, None
            weights = _name_weights(config.model_config, loader, settings.revision)
            if speculation := config.speculative_config:
                own = speculation.draft_model_config
                apart = own and own.model != config.model_config.model
                draft = (
                    f"{speculation.method} {_name_weights(own, loader, settings.revision) if apart else ''}"
                )
            self.base.set_result(
                Space(
                    weights,
                    arrangement.layout,
                    arrangement.page_tokens,
                    draft=draft,
                    settings=_describe(config, arrangement),
                    strict=settings.histories == "strict",
                )
            )
        except Exception as error:  # noqa: BLE001
            self.base.set_exception(as_gate(error))

    def _make_variant(self, adapter: str | None, salt: str | None, epoch: str) -> Space:
        salt = json.dumps([salt, epoch]) if salt or epoch else None
        return dataclasses.replace(self.base.result(), adapter=adapter, salt=salt)

    def of(self, adapter: str | None, salt: str | None) -> Space:
        return self._variant(adapter, salt, self._epoch)

    def start_afresh(self) -> None:
        """Nothing names the weights now, so no other engine can be known to have the same."""
        self._epoch = secrets.token_hex(16)

    def name_adapter(self, lora: Any) -> Future[str]:
        if self._paths.setdefault(lora.lora_int_id, lora.lora_path) != lora.lora_path or lora.load_inplace:
            self.spoil(lora.lora_int_id)
        return self._readers.submit(self._read_adapter, lora.lora_path)

    def spoil(self, adapter: int) -> None:
        """vLLM knows an adapter by its id, and its KV by its path, so neither can be trusted any more."""
        self._spoiled |= {adapter, self._paths.get(adapter, adapter)}

    def is_spoiled(self, lora: Any) -> bool:
        if lora and lora.lora_int_id in self._spoiled:
            self._spoiled.add(lora.lora_path)
        return bool(lora and lora.lora_path in self._spoiled)

    def _read_adapter(self, path: str) -> str:
        from vllm.lora.utils import get_adapter_absolute_path  # Slow to import.

        def stamp(folder: Path) -> object:
            return [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, weight_files(folder))]

        try:
            if path not in self._adapters:
                folder = Path(get_adapter_absolute_path(path))
                self._adapters[path] = folder, stamp(folder), content_digest(folder)
            folder, first_seen, digest = self._adapters[path]
            if stamp(folder) != first_seen:
                self._spoiled.add(path)
        except OSError as error:
            raise Gate("adapter_unreadable", str(error)) from error
        return digest

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
