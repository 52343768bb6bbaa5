"""Naming a model's weights, so that only engines with the same ones share KV."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from kvcairn.util.weights import content_digest, weight_files
from kvcairn_connectors.gates import Gate

_STAMP = "KVCAIRN_WEIGHTS_STAMP"
_LOADERS_OF_THE_FOLDER = {
    *("auto", "hf", "pt", "mistral", "npcache", "safetensors", "fastsafetensors", "instanttensor"),
    *("bitsandbytes", "gguf", "runai_streamer", "sharded_state"),
}


class Source(NamedTuple):
    """Where an engine took a model's weights from."""

    model: str
    elsewhere: str  # As in object storage.
    loader: str
    revision: Any
    commit: str | None


def stamp(folder: Path, time: str = "st_ctime_ns") -> str:
    """A quick hash of a folder that changes with any of its files. Raises OSError."""
    files = [(s.st_ino, s.st_size, getattr(s, time)) for s in map(Path.stat, weight_files(folder))]
    return blake3(repr(files).encode()).hexdigest(16)


def _stamp_model(model: str) -> str:
    """A model's stamp.

    It leaves out ctime, which changes when the kubelet gives a shared volume to another replica's group.
    """
    return stamp(Path(model), "st_mtime_ns")


def note_before_loading(model: str) -> None:
    """Record the model's stamp.

    The files are hashed only after they are loaded, in a child of this process.
    """
    with contextlib.suppress(OSError):
        os.environ[_STAMP] = f"{_stamp_model(model)} {model}"


def _name_folder(model: str) -> str:
    try:
        noted, _, of_model = os.environ.get(_STAMP, "").partition(" ")
        before = noted if of_model == model else _stamp_model(model)
        digest = content_digest(Path(model))
        if _stamp_model(model) != before:
            raise Gate("weights", f"{model} has changed since this engine began to load it")
    except OSError as error:
        raise Gate("weights", f"{error}: name them with the setting `revision`") from error
    return f"local@{digest}"


def name_weights(source: Source, revision: str) -> str:
    from huggingface_hub import try_to_load_from_cache

    if source.loader == "dummy" and not revision:
        raise Gate("weights", "they are random: for a benchmark, name them with the setting `revision`")
    if revision:
        return f"{source.elsewhere or source.model}@{revision}"
    if source.elsewhere or source.loader not in _LOADERS_OF_THE_FOLDER:
        raise Gate("weights", "they are not in a folder or on the hub: name them with the setting `revision`")
    if os.path.exists(source.model):
        return _name_folder(source.model)
    commit = source.commit
    if not commit and isinstance(
        file := try_to_load_from_cache(source.model, "config.json", None, source.revision), str
    ):
        commit = Path(file).parent.name
    if not commit:
        raise Gate("weights", f"the commit of {source.model} is not known: give it as the setting `revision`")
    return f"{source.model}@{commit}"
