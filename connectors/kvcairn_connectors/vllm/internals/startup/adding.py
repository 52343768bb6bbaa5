"""Puts the connector into vLLM's configuration, and takes back what vLLM changes for any connector.

Both functions get the flags before vLLM builds from them, and return what to do with the result.
"""

import copy
import dataclasses
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvcairn_connectors.annotations import settings_from
from kvcairn_connectors.gates import Gate, log
from kvcairn_connectors.plugin import IN_A_GROUP
from kvcairn_connectors.vllm.internals.contract import check_release
from kvcairn_connectors.vllm.internals.hooks import agree_across_pods
from kvcairn_connectors.vllm.settings import read_settings
from kvcairn_connectors.weights import note_before_loading

Build = Callable[[Any], Any]
Finish = Callable[[Any, Build], Any]

_NAME, _MULTI = "KvcairnConnector", "MultiConnector"
_ASKS_ABOUT_CONNECTORS = re.compile(rb"kv_transfer_config|supports_kv_connector")
# These ask too, but refuse one only under --monokernel.
_TAKE_A_CONNECTOR = {"deepseek_v4", "kimi_k3", "minimax_m3", "mistral", "qwen3_5"}


def make_safe(flags: Any) -> Finish:
    """The last step of building a configuration whose flags name our connector."""
    flags.kv_transfer_config.kv_load_failure_policy = "recompute"
    note_before_loading(flags.model)
    return lambda config, _: _accept_no_more(config, flags)


def add_connector(flags: Any) -> Finish:
    """The last step of building a configuration whose flags lack our connector.

    vLLM changes those that it builds from, so the second build has a copy.
    """
    check_release("")
    again = copy.deepcopy(flags)
    note_before_loading(flags.model)

    def finish(plain: Any, build: Build) -> Any:
        from kvcairn_connectors.vllm.internals.config import check_engine

        check_engine(plain)
        _check_start(plain)
        _check_group(plain)
        # Its own offloading is among the plain connectors by now, and the flag would replace them all.
        again.kv_transfer_config, again.kv_offloading_size = _with_ours(plain), None
        try:
            config = build(again)
        except ValueError as error:
            raise Gate("refused", _words_of(error)) from error
        if config.parallel_config.nnodes_within_dp > 1:
            os.environ[IN_A_GROUP] = "1"  # For workers that are spawned,
            agree_across_pods()  # and for those that are forked.
        log.info("kvcairn has added its connector")
        return _accept_no_more(config, flags)

    return finish


def _words_of(error: ValueError) -> str:
    """An error's words, without what pydantic puts around them."""
    return re.sub(r"(?s)^\d+ validation error.*?Value error, |\s*\[type=.*", "", str(error))


def _connectors(transfer: Any) -> list[dict[str, Any]]:
    if not (transfer and transfer.kv_connector):
        return []
    if transfer.kv_connector == _MULTI:
        return list(transfer.kv_connector_extra_config["connectors"])
    # vLLM gives each its own id, with a suffix for each data-parallel engine.
    return [{name: value for name, value in dataclasses.asdict(transfer).items() if name != "engine_id"}]


def _with_ours(config: Any) -> Any:
    from vllm.config import KVTransferConfig

    theirs = config.kv_transfer_config
    settings = settings_from("KVCAIRN_VLLM_SETTINGS")
    if _has_its_front_end_elsewhere(config.parallel_config):
        # A front end with no label would end at statistics from a connector that it does not know.
        settings["metrics"] = False
    ours = {
        "kv_connector": _NAME,
        "kv_connector_module_path": "kvcairn_connectors.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": settings,
    }
    read_settings(alone := KVTransferConfig(**ours))
    if not (others := _connectors(theirs)):
        return alone
    # Theirs come first, and so win where both could load.
    extra = theirs.kv_connector_extra_config if theirs.kv_connector == _MULTI else {}
    return dataclasses.replace(
        theirs,
        kv_connector=_MULTI,
        kv_connector_module_path=None,
        kv_connector_extra_config=extra | {"connectors": [*others, ours]},
        kv_load_failure_policy="recompute",
    )


def _has_its_front_end_elsewhere(parallel: Any) -> bool:
    return bool(parallel.data_parallel_rank and not parallel.local_engines_only)


def _accept_no_more(config: Any, flags: Any) -> Any:
    """Keep requests to what they could bring without a connector.

    vLLM takes one to mean a trusted proxy, and lets requests bring embeddings and token ids.
    """
    from vllm.renderers import online_renderer

    if hasattr(online_renderer, "_OFFLOAD_ONLY_CONNECTORS"):  # 0.35 takes the ids with no connector too.
        online_renderer._OFFLOAD_ONLY_CONNECTORS |= {_NAME}
    media, encoders = config.model_config.multimodal_config, config.ec_transfer_config
    is_meant = (encoders and encoders.is_ec_consumer) or any(
        each["kv_connector"] != _NAME and each["kv_role"] != "kv_producer"
        for each in _connectors(config.kv_transfer_config)
    )
    if media and not is_meant:
        media.enable_mm_embeds, media.allow_missing_mm_embeddings = flags.enable_mm_embeds, False
    return config


def _check_start(config: Any) -> None:
    """What vLLM refuses only once the weights are loading, when it is too late to stand back."""
    from vllm import ModelRegistry, envs

    model, cache, backend = config.model_config, config.cache_config, config.attention_config.backend
    module = getattr(ModelRegistry.models.get(model.architecture), "module_name", "")
    layout = envs.VLLM_KV_CACHE_LAYOUT or ""
    refusals = {
        f"{model.architecture}'s own code, which may refuse one": _may_refuse(
            module, bool(config.speculative_config)
        ),
        "another connector that not all ranks answer": config.parallel_config.world_size > 1
        and any(map(_counts_ranks_itself, _connectors(config.kv_transfer_config))),
        "--monokernel": config.kernel_config.monokernel,
        "--prefix-match-unit, without prefix caching": cache.prefix_match_unit
        and not cache.enable_prefix_caching,
        f"the layout {layout}": len(layout) > len("HND") and set(layout[:2]) != {"L", "B"},
        f"the attention back end {backend and backend.name}": backend
        and backend.name.startswith("ROCM")
        and not backend.get_class().supports_kv_connector(),
    }
    if cause := next((cause for cause, holds in refusals.items() if holds), None):
        raise Gate("refused", f"vLLM might not start with a connector, because of {cause}")


def _counts_ranks_itself(connector: dict[str, Any]) -> bool:
    """Whether another connector counts its finished ranks itself.

    With ours beside it, vLLM would wait for all. NIXL and LMCache have the method, and give none.
    """
    from vllm.config import KVTransferConfig

    count = KVConnectorFactory.get_connector_class(KVTransferConfig(**connector)).get_finished_count
    is_silent = connector["kv_connector"].startswith(("Nixl", "LMCache"))
    return count is not KVConnectorBase_V1.get_finished_count and not is_silent


def _may_refuse(module: str, has_drafts: bool) -> bool:
    """Whether a model's code may refuse a connector.

    Its source is read and not imported, which could take the GPU in the wrong process.
    """
    package, *parts = module.split(".")
    if package != "vllm":
        return False
    if parts[0] == "models" and (parts[1] in _TAKE_A_CONNECTOR or (parts[1] == "hy_v4" and not has_drafts)):
        return False
    own = Path(vllm.__file__).parent.joinpath(*(parts[:2] if parts[0] == "models" else parts))
    files = own.rglob("*.py") if own.is_dir() else [own.with_suffix(".py")]
    return any(_ASKS_ABOUT_CONNECTORS.search(file.read_bytes()) for file in files)


def _check_group(config: Any) -> None:
    """Check that all of an engine's pods can have the connector.

    The label is a pod's, and an engine may have several.
    """
    from vllm.platforms import current_platform

    parallel = config.parallel_config
    if parallel.use_ray or parallel.data_parallel_backend == "ray":
        probe = [sys.executable, "-P", str(Path(__file__).with_name("ray_nodes.py"))]
        wanted = str(parallel.world_size_across_dp), current_platform.ray_device_key
        done = subprocess.run([*probe, *wanted], capture_output=True, text=True)
        if done.returncode:
            raise Gate("group", (done.stderr.strip().splitlines() or ["Ray could not be asked"])[-1])
    elif _connectors(config.kv_transfer_config) and (
        parallel.nnodes_within_dp > 1
        or (
            parallel.data_parallel_size_local < parallel.data_parallel_size
            and not parallel.local_engines_only
        )
    ):
        raise Gate(
            "group",
            "its pods must all have the same connectors, and cannot ask each other: "
            f"name {_NAME} beside the other one in --kv-transfer-config",
        )
