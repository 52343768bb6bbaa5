"""What the back end or the linker may be told, in its extra configuration."""

import os
from typing import Annotated, Any

import msgspec

from kvcairn_connectors.gates import Gate

# SGLang leaves these of its own among ours.
_SGLANGS = ("backend_name", "module_path", "class_name", "interface_v1", "file_storage_path")


class SglangSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The SGLang connector's settings."""

    address: str = ""
    revision: str = ""
    timeout: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 1.0
    shared_memory: bool = True
    direct: bool = False
    checked_version: str = ""


def read_settings(given: dict[str, Any]) -> SglangSettings:
    own = {name: value for name, value in given.items() if name not in _SGLANGS}
    try:
        settings = msgspec.convert(
            {"address": os.environ.get("KVCAIRN_CACHE", "")} | own, SglangSettings, strict=False
        )
    except msgspec.ValidationError as error:
        known = ", ".join(SglangSettings.__struct_fields__)
        raise Gate("settings", f"the connector's settings are wrong: {error}. It takes {known}") from error
    if not settings.address:
        raise Gate("settings", "give the cache's `address` as a setting, or in $KVCAIRN_CACHE")
    return settings
