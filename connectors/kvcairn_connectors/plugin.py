"""vLLM's plug-in. It is loaded into whatever an image has, so at first it needs only Python 3.8."""

from __future__ import annotations

import functools
import logging
import os
from typing import Any

log = logging.getLogger("vllm.kvcairn")

SWITCH, IN_A_GROUP = "KVCAIRN_VLLM", "KVCAIRN_VLLM_IN_A_GROUP"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_announcers: list[object] = []


def _is_on() -> bool:
    value = os.environ.get(SWITCH, "").strip().lower()
    if value not in _ON + _OFF:  # An error would stop the engine.
        log.warning(
            "kvcairn takes %s=%r for off. Write one of %s to turn it on.", SWITCH, value, ", ".join(_ON)
        )
    return value in _ON


def register() -> None:
    """Wrap the method that builds vLLM's configuration.

    vLLM offers a plug-in no hook on that, but every entry point calls the method.
    """
    if os.environ.get(IN_A_GROUP):
        from kvcairn_connectors.vllm.internals.hooks import agree_across_pods

        agree_across_pods()
    try:
        from vllm.engine.arg_utils import EngineArgs

        build = EngineArgs.create_engine_config
    except Exception as error:  # noqa: BLE001
        if _is_on():
            _stand_back(error)
        return

    @functools.wraps(build)
    def create_engine_config(flags: Any, *arguments: Any, **options: Any) -> Any:
        return _configure(flags, lambda flags: build(flags, *arguments, **options))

    if not hasattr(build, "has_kvcairn"):
        vars(create_engine_config)["has_kvcairn"] = True
        EngineArgs.create_engine_config = create_engine_config


def _configure(flags: Any, build: Any) -> Any:
    is_named = "KvcairnConnector" in repr(getattr(flags, "kv_transfer_config", None))
    if not is_named and not _is_on():
        return build(flags)
    # A connector that the user has named stays, and says for itself what is wrong.
    give_up = (
        functools.partial(log.warning, "kvcairn leaves the configuration as it is: %r")
        if is_named
        else _stand_back
    )
    finish = None
    try:
        from kvcairn_connectors.vllm.internals.startup import adding

        finish = (adding.make_safe if is_named else adding.add_connector)(flags)
    except Exception as error:  # noqa: BLE001
        give_up(error)
    config = build(flags)  # What this raises is the user's own.
    try:
        return finish(config, build) if finish else config
    except Exception as error:  # noqa: BLE001
        give_up(error)
        return config


def _stand_back(error: Exception) -> None:
    """Let the engine go on without a connector, and have `kvcairn status` say why."""
    why = str(error)
    if not hasattr(error, "level"):  # It is no Gate.
        import vllm

        gate = "vllm_version" if isinstance(error, (ImportError, SyntaxError)) else "error"
        why = f"{gate}: kvcairn cannot start in vLLM {vllm.__version__}. {type(error).__name__}: {error}"
    log.warning("kvcairn falls back to the level uncached. %s", why)
    try:
        import kvcairn

        cache = kvcairn.connect(os.environ["KVCAIRN_CACHE"], engine="vllm", shared_memory=False)
        cache.announce(None, "uncached", why)
        _announcers.append(cache)
    except Exception as error:  # noqa: BLE001
        log.warning("kvcairn cannot tell the cache so. %s: %s", type(error).__name__, error)
