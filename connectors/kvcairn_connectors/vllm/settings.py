"""What `kv_connector_extra_config` may hold."""

import os
from typing import Annotated, Any, Literal

import msgspec

from kvcairn_connectors.gates import Gate


class ConnectorSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The connector's settings."""

    address: str = ""
    histories: Literal["mixed", "strict"] = "mixed"
    revision: str = ""
    timeout: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 1.0
    shared_memory: bool = True
    always_load: bool = False
    prefetch: bool = True
    hand_over: bool = False
    metrics: bool = True
    checked_version: str = ""


def read_settings(transfer_config: Any) -> ConnectorSettings:
    defaults = {
        "address": os.environ.get("KVCAIRN_CACHE", ""),
        "hand_over": transfer_config.kv_role == "kv_producer",
    }
    try:
        settings = msgspec.convert(
            defaults | transfer_config.kv_connector_extra_config, ConnectorSettings, strict=False
        )
    except msgspec.ValidationError as error:
        known = ", ".join(ConnectorSettings.__struct_fields__)
        raise Gate("settings", f"kv_connector_extra_config is wrong: {error}. It takes {known}") from error
    if not settings.address:
        raise Gate(
            "settings", "give the cache's `address` in kv_connector_extra_config, or in $KVCAIRN_CACHE"
        )
    return settings
