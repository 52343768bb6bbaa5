"""Importing this lets SGLang's CUDA wheel run on a CPU. Scheduler, HiCache, pools and models stay its own.

It patches private names, so it fits one version.
"""

# ruff: noqa: E402
import multiprocessing
import os
import sys
import types

os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_CPU_OMP_THREADS_BIND="0|0")

import torch

from tests.connectors.sglang.cpu import kernels

torch.cpu._is_amx_tile_supported = lambda: False  # The same paths on every processor.
for name in ("nms", "qnms"):  # torchvision's compiled part is for CUDA.
    torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float threshold) -> Tensor")
multiprocessing.set_start_method("fork")  # So that children have the shim, and start at once.
multiprocessing.set_start_method = lambda *_, **__: None


class _CompiledKernels(types.ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_, **__):
            raise NotImplementedError(f"the kernel {name} has no stand-in")

        return kernels.STAND_INS.get(name, missing)


for name in ("sgl_kernel", "sgl_kernel.mamba", "sgl_kernel.kvcacheio"):
    sys.modules[name] = _CompiledKernels(name)
vars(torch.ops.sgl_kernel).update(kernels.STAND_INS)


class _Event:
    """On a CPU all work is done when its call returns."""

    def __init__(self, *_, **__):
        pass

    def query(self):
        return True

    def elapsed_time(self, _):
        return 1.0

    record = wait = synchronize = __init__


torch.cpu.Event = _Event
torch.Tensor.pin_memory = lambda tensor, *_: tensor


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


vars(torch).update({name: _unpinned(getattr(torch, name)) for name in ("empty", "full", "tensor", "zeros")})
torch.cpu.Stream.synchronize = lambda _: None

from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.attention import hybrid_linear_attn_backend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache import kv_cache_dtype
from sglang.srt.mem_cache.pool_host import base, common, mamba, mha, mla
from sglang.srt.models import deepseek_v2

from kvcairn_connectors.sglang.internals import adding

common._cuda_host_register = common._cuda_host_unregister = base._cuda_host_unregister = lambda *_, **__: None
base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # A small machine has not the 10 GiB that SGLang leaves free.
for module in (mha, mla, mamba, hybrid_linear_attn_backend):  # They import these only for a GPU.
    vars(module).update(kernels.STAND_INS)
mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True  # It is the default on a GPU.
kv_cache_dtype.current_platform = types.SimpleNamespace(is_cpu=lambda: False)  # So that it takes E5M2.
_free_bytes = base.available_host_memory_bytes
base.available_host_memory_bytes = lambda **how: (
    int(os.environ.get("SHIM_FREE_HOST_BYTES", 0)) or _free_bytes(**how)
)
_has_host_pools = adding.has_host_pools
adding.has_host_pools = lambda device: _has_host_pools(device if "SHIM_IS_A_CPU" in os.environ else "cuda")
TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1  # For data-parallel attention.
# PyTorch's attention takes MLA only in its absorbed form.
deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: deepseek_v2.AttnForwardMethod.MLA
