"""Importing this makes vLLM take the machine for an H100, on which models can be built but not run.

Its compiled extensions are mocks, and what it would put on the GPU goes to torch's meta device. The choice of
back ends, the cache's specs, their grouping and the tensors' views stay vLLM's.
"""

# ruff: noqa: E402
import gc
import importlib.abc
import importlib.machinery
import os
import sys
from types import SimpleNamespace
from unittest import mock

os.environ.update(HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_LOGGING_LEVEL="ERROR")

gc.set_threshold(200_000)  # Collections would be a quarter of the time.

import torch
import xgrammar  # noqa: F401  It looks for the real ones of those that are mocked below.
from torch.overrides import TorchFunctionMode

_COMPILED = (
    *("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm._flashmla_C", "vllm._flashkda_C"),
    *("vllm._flashmla_extension_C", "vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
    *(
        "vllm.third_party.deep_gemm",
        "vllm.vllm_flash_attn.cute",
        "cutlass",
        "quack",
        "tilelang",
        "cuda",
        "flashinfer",
    ),
)


class _Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if any(f"{name}.".startswith(f"{compiled}.") for compiled in _COMPILED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="0")

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Mocks())
for name in ("nms", "qnms"):
    torch.library.define(
        f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
    )
_CARD = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30
)
_CARD.is_integrated = False
torch.cuda.get_device_properties = lambda *_: _CARD
torch.cuda.get_device_capability = lambda *_: (_CARD.major, _CARD.minor)
torch.cuda.get_device_name = lambda *_: _CARD.name
torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
for name in ("Stream", "Event"):
    setattr(torch.cuda, name, type(name, (), {"__init__": lambda *_, **__: None}))

torch.accelerator.empty_cache = lambda: None
torch.ops._C = torch.ops._flashkda_C = mock.MagicMock(**{"get_workspace_size.return_value": 1})
torch.library.register_fake = lambda *_, **__: lambda function: function

import vllm.platforms

vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"

from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.transformers_utils import config as configs
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.attention.backends import flashinfer
from vllm.v1.attention.ops import cp_common
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.worker_base import WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager

from tests.connectors.vllm.cpu.interpreter import spare_the_interpreter

# These only take time.
registry._run_in_subprocess = lambda inspect: inspect()
registry._LazyRegisteredModel._get_module_hash = loading.record_metadata_for_reloading = lambda _: None
configs.with_retry = lambda function, *_, **__: function()

cp_common.symm_mem_available = False
flashinfer._get_multi_ctas_kv_counter_buffer = mock.Mock()
spare_the_interpreter()
init_workspace_manager(torch.device("meta"))
type(current_platform).is_arch_support_pdl = classmethod(
    lambda _: False
)  # The interpreter has no such launches.
type(current_platform).device_count = classmethod(lambda _: 8)


_READS = (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.__bool__)


def _is_gpu(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class _OnMeta(TorchFunctionMode):
    def __torch_function__(self, function, _types, arguments=(), options=None):
        options = dict(options or {})
        options.pop("pin_memory", None)
        if _is_gpu(options.get("device")) or type(options.get("device")) is int:
            options["device"] = "meta"
        if function is torch.Tensor.to:
            arguments = ["meta" if _is_gpu(each) else each for each in arguments]
        if function in _READS and arguments[0].is_meta:
            return function(torch.ones_like(arguments[0], device="cpu"))
        return function(*arguments, **options)


def _join_group(rank, ranks):
    def group(rank, ranks):
        sizes = {"world_size": ranks, "rank_in_group": rank, "rank": rank, "ranks": [*range(ranks)]}
        sizes |= {"device_group.size.return_value": ranks, "device_group.rank.return_value": rank}
        return mock.Mock(**sizes, is_first_rank=True, is_last_rank=True, device_communicator=None)

    for name in ("_WORLD", "_TP", "_EP", "_ETP"):
        setattr(parallel_state, name, group(rank, ranks))
    for name in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, group(0, 1))


class _Planned(Exception):
    pass


def _plan(config, memory):
    """By the engine's own code, which is stopped where it would have the workers allocate."""
    worker = SimpleNamespace(vllm_config=config)

    def stop(planned):
        raise _Planned(planned[0])

    executor = SimpleNamespace(
        get_kv_cache_layer_configs=lambda: [attn_utils.get_kv_cache_layer_configs(config)],
        get_supported_kv_cache_layouts=lambda: [WorkerBase.get_supported_kv_cache_layouts(worker)],
        set_kv_cache_layout=lambda *layout: WorkerBase.set_kv_cache_layout(worker, *layout),
        set_mamba_block_size=lambda _: None,
        determine_available_memory=lambda: [memory],
        initialize_from_config=stop,
    )
    config.cache_config.enable_extensible_kv_cache = False
    try:
        EngineCore._initialize_kv_caches(SimpleNamespace(model_executor=executor), config)
    except _Planned as planned:
        return planned.args[0]


def build(folder, memory=None, rank=0, blackwell=False, **options):
    """One rank's configuration, cache configuration and cache tensors, as a connector is given them.

    With `memory`, the tensors are so many real bytes on the CPU. `blackwell` changes the card.
    """
    _CARD.major = 10 if blackwell else 9
    for cached in (type(current_platform).get_device_capability, selector._cached_get_attn_backend):
        cached.cache_clear()
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16"} | options
    config = EngineArgs(str(folder), load_format="dummy", max_num_seqs=4, **options).create_engine_config()
    config.kernel_config.enable_jit_warmup = False
    _join_group(rank, config.parallel_config.tensor_parallel_size)
    with set_current_vllm_config(config):
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), _OnMeta():
            loading.initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        planned, modules = _plan(config, memory or 1 << 40), config.compilation_config.static_forward_context
        device = torch.device("cpu" if memory else "meta")
        groups, _, kernel_blocks = attn_utils.init_attn_backend(
            planned, config, device, no_attn_metadata_layer_names=modules
        )
        groups = [group for each in groups for group in each]
        tensors = attn_utils.init_kv_cache(
            modules, planned, device, kernel_blocks, config, attn_groups=groups
        )
    return config, planned, tensors
