"""The version of this package."""

import functools
import importlib.metadata


@functools.cache
def release() -> str:
    try:
        return importlib.metadata.version("kvcairn")
    except importlib.metadata.PackageNotFoundError:  # Copied into an image, not installed.
        return "unknown"
