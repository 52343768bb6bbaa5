"""Giving an engine in a labelled pod the flags that make it use the cache, if it can take them."""

import copy
import json
import os
from collections.abc import Callable
from typing import Any

import msgspec

from kvcairn_connectors.gates import Gate, log
from kvcairn_connectors.sglang.internals.config import check_engine
from kvcairn_connectors.sglang.sequences import HASH_WORDS
from kvcairn_connectors.sglang.settings import read_settings

_MODULE = "kvcairn_connectors.sglang"
_PAGE_SIZE = 64
_MOST_BUFFER_GB = 16
# What a rank may take of the host's memory besides. If it takes more than this and a buffer, SGLang ends.
_RANK_GB = 8
_WEIGHTS_IN_HOST_MEMORY = """cpu_offload_gb offload_group_size ple_offload_embedding kt_weight_path
    enable_paged_experts enable_weights_cpu_backup"""
_OTHER_CACHES = (
    "hicache_storage_backend",
    "enable_unified_cache_external_linker",
    "enable_lmcache",
    "enable_flexkv",
)


def flags_for(server_args: Any, resolve: Callable[[Any], None], given: dict[str, Any]) -> dict[str, Any]:
    """The flags to add. They are tried on a copy first, since SGLang resolves a set of flags only once."""
    settings = read_settings(given)
    if others := [name for name in _OTHER_CACHES if getattr(server_args, name)]:
        raise Gate("another_cache", f"SGLang takes one, and this has --{others[0].replace('_', '-')}")
    if server_args.nnodes > 1:  # Ranks whose flags differ would wait for one another for ever.
        raise Gate("group", "a pod cannot know that the others add the same flags: name the back end in each")
    plain = _tried(server_args, {}, resolve)
    check_engine(plain, settings.checked_version)
    resolved = plain.resolved_dict()
    is_direct = settings.direct and not server_args.enable_hierarchical_cache
    flags = _linker_flags(given) if is_direct else _hicache_flags(server_args, resolved, given)
    if resolved["page_size"] < HASH_WORDS:
        if server_args.page_size:
            raise Gate(
                "page_size", f"pages of {server_args.page_size} tokens are too small: use --page-size 64"
            )
        if resolved["disaggregation_mode"] != "null":  # A pair whose pages differ serves no request.
            raise Gate("page_size", "its pages are too small: give both halves of the pair --page-size 64")
        flags["page_size"] = _PAGE_SIZE
    try:
        (with_ours := _tried(server_args, flags, resolve)).check_server_args()
    except Exception as error:
        raise Gate("flags", f"SGLang does not take {', '.join(flags)} for this engine: {error}") from error
    check_engine(with_ours, settings.checked_version)
    _build_page_hash()
    log.info("kvcairn adds to SGLang's flags: %s", flags)
    return flags


def _tried(server_args: Any, flags: dict[str, Any], resolve: Callable[[Any], None]) -> Any:
    trial, variables = copy.deepcopy(server_args), dict(os.environ)
    for name, value in flags.items():
        setattr(trial, name, value)
    try:
        resolve(trial)
    finally:  # SGLang sets some as it resolves.
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
    return trial


def _build_page_hash() -> None:
    """SGLang compiles it when it first has a back end, and ends if it cannot. The ranks find this build."""
    from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash

    try:
        ensure_native_hash()
    except RuntimeError as error:
        needs = "a C++ compiler, ninja, OpenSSL's headers and a cache folder that it can write"
        raise Gate("page_hash", f"SGLang needs {needs}: {str(error.__cause__ or error)[-300:]}") from error


def has_host_pools(device: str) -> bool:
    return device == "cuda"  # Which is also AMD's name.


def _linker_flags(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "dynamic",
        "unified_cache_external_linker_config": {
            "linker": "KvcairnLinker",
            "linker_module_path": _MODULE,
            "linker_extra_config": settings,
        },
    }


def _hicache_flags(server_args: Any, resolved: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    if server_args.hicache_write_policy == "write_back":
        raise Gate("write_policy", "write_back offers a sequence's last pages first: use write_through")
    ours: dict[str, Any] = {"backend_name": "kvcairn", "module_path": _MODULE, "class_name": "KvcairnStorage"}
    ours |= {"interface_v1": 1, "hicache_storage_pass_prefix_keys": True}
    flags: dict[str, Any] = {
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config": json.dumps(
            _their_extra_config(server_args) | settings | ours
        ),
    }
    if server_args.enable_hierarchical_cache:  # Its host pool stays as the user has made it.
        return flags
    if not has_host_pools(resolved["device"]):
        raise Gate("device", f"HiCache may not start on {resolved['device']}: turn it on yourself to use it")
    flags |= {"enable_hierarchical_cache": True}
    flags |= {"hicache_host_memory_mode": server_args.hicache_host_memory_mode or "buffer_only"}
    if not (server_args.hicache_size or server_args.hicache_ratio):
        flags["hicache_size"] = _buffer_gb(resolved)
    return flags


def _their_extra_config(server_args: Any) -> dict[str, Any]:
    """It may have SGLang's own settings for prefetches."""
    text = server_args.hicache_storage_backend_extra_config or "{}"
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise Gate("settings", "--hicache-storage-backend-extra-config must be a JSON object here") from error


def _buffer_gb(resolved: dict[str, Any]) -> int:
    """A size for each rank's host pool that leaves the pod well within its memory limit."""
    from sglang.srt.mem_cache.pool_host import base

    if given := [name for name in _WEIGHTS_IN_HOST_MEMORY.split() if resolved[name] not in (None, 0, -1)]:
        flag = given[0].replace("_", "-")
        raise Gate("host_memory", f"with --{flag}, it is not known what will be free: set --hicache-size")
    replicas = resolved["dp_size"] if resolved["attn_dp_size"] == 1 else 1
    ranks = resolved["tp_size"] * resolved["pp_size"] * replicas
    free = (
        base.available_host_memory_bytes(allow_cgroup_fallback=True) - base.HICACHE_HOST_MEMORY_RESERVE_BYTES
    )
    if (size := int(min(_MOST_BUFFER_GB, (free / 1e9 / ranks - _RANK_GB) / 2))) < 1:
        needed = base.HICACHE_HOST_MEMORY_RESERVE_BYTES / 1e9 + ranks * (_RANK_GB + 2)
        raise Gate("host_memory", f"HiCache needs {needed:.0f} GB of free memory here: raise the pod's limit")
    return size
