"""Naming weights that lie in a folder by their content."""

from pathlib import Path

from blake3 import blake3

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SETTINGS = ("adapter_config.json", "hf_quant_config.json", "quantize_config.json")


def weight_files(path: Path) -> list[Path]:
    """The files of weights, with the code and settings that apply them. Raises OSError if there are none."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    if not any(file.suffix in _WEIGHTS for file in files):
        raise FileNotFoundError(f"{path} has no file of weights")
    return [file for file in files if file.suffix in (*_WEIGHTS, ".py") or file.name in _SETTINGS]


def content_digest(path: Path) -> str:
    digest = blake3(max_threads=blake3.AUTO)
    for file in weight_files(path):
        digest.update(f"{file.name}\0{file.stat().st_size}\0".encode(errors="surrogateescape"))
        digest.update_mmap(file)
    return digest.hexdigest(16)
