"""What `adapter_params` may hold."""

import os
from collections.abc import Mapping

import msgspec


class AdapterSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The adapter's settings."""

    address: str = msgspec.field(default_factory=lambda: os.environ.get("KVCAIRN_CACHE", ""))
    namespace: str = "lmcache"
    timeout: float = 1.0


def parse(parameters: Mapping[str, object]) -> AdapterSettings:
    try:
        settings = msgspec.convert(parameters, AdapterSettings)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{error}; the settings are {', '.join(AdapterSettings.__struct_fields__)}"
        ) from None
    if not settings.address:
        raise ValueError('there is no cache address: give "address", or set KVCAIRN_CACHE')
    if not settings.namespace:
        raise ValueError('"namespace" must not be empty')
    return settings
