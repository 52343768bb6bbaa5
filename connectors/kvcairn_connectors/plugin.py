"""The plug-ins for vLLM and SGLang.

They are loaded into whatever an image has, so at first they need only Python 3.8.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from typing import Any

log = logging.getLogger("vllm.kvcairn")

SWITCH, IN_A_GROUP = "KVCAIRN_VLLM", "KVCAIRN_VLLM_IN_A_GROUP"
SGLANG_SWITCH = "KVCAIRN_SGLANG"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_announcers: list[object] = []


def _is_on(switch: str = SWITCH) -> bool:
    value = os.environ.get(switch, "").strip().lower()
    if value not in _ON + _OFF:  # An error would stop the engine.
        log.warning(
            "kvcairn takes %s=%r for off. Write one of %s to turn it on.", switch, value, ", ".join(_ON)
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


def register_in_sglang() -> None:
    """Wrap the method that resolves SGLang's flags, which every entry point calls before it reads them."""
    try:
        from sglang.srt.server_args import ServerArgs

        resolve = ServerArgs.resolve_once
    except Exception as error:  # noqa: BLE001
        if _is_on(SGLANG_SWITCH):
            _stand_back(error, "SGLang")
        return

    @functools.wraps(resolve)
    def resolve_once(flags: Any) -> None:
        is_new = not getattr(flags, "_resolution_finished", False)
        for name, value in _flags_for_sglang(flags, resolve).items() if is_new else ():
            setattr(flags, name, value)
        resolve(flags)  # What this raises is the user's own.

    ServerArgs.resolve_once = resolve_once


def _flags_for_sglang(flags: Any, resolve: Any) -> dict[str, Any]:
    configs = "hicache_storage_backend_extra_config", "unified_cache_external_linker_config"
    is_named = any("kvcairn_connectors" in str(getattr(flags, name, "")) for name in configs)
    if not is_named and not _is_on(SGLANG_SWITCH):
        return {}
    try:
        from kvcairn_connectors.annotations import settings_from
        from kvcairn_connectors.sglang.internals.adding import flags_for
        from kvcairn_connectors.weights import note_before_loading

        note_before_loading(flags.model_path)
        return {} if is_named else flags_for(flags, resolve, settings_from("KVCAIRN_SGLANG_SETTINGS"))
    except Exception as error:  # noqa: BLE001
        _stand_back(error, "SGLang")
        return {}


def _stand_back(error: Exception, title: str = "vLLM") -> None:
    """Let the engine go on without a connector, and have `kvcairn status` say why."""
    why, engine = str(error), title.lower()
    if not hasattr(error, "level"):  # It is no Gate.
        version = getattr(sys.modules.get(engine), "__version__", "")
        gate = f"{engine}_version" if isinstance(error, (ImportError, SyntaxError)) else "error"
        why = f"{gate}: kvcairn cannot start in {title} {version}. {type(error).__name__}: {error}"
    log.warning("kvcairn falls back to the level uncached. %s", why)
    try:
        import kvcairn

        cache = kvcairn.connect(os.environ["KVCAIRN_CACHE"], engine=engine, shared_memory=False)
        cache.announce(None, "uncached", why)
        _announcers.append(cache)
    except Exception as error:  # noqa: BLE001
        log.warning("kvcairn cannot tell the cache so. %s: %s", type(error).__name__, error)
