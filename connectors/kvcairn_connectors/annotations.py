"""The settings that the webhook has taken from a pod's annotations."""

import os
from typing import Any

import msgspec

from kvcairn_connectors.gates import Gate


def settings_from(variable: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(os.environ.get(variable) or "{}", type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise Gate("settings", f"${variable} must be a JSON object: {error}") from error
