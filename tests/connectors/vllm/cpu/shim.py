"""Importing this lets vLLM's CUDA wheel run on a CPU. Scheduler, KV manager, runner and models stay vLLM's.

It patches private names, so it fits one version. As a program, it runs a module: `... shim MODULE ARGUMENTS`.
With TRITON_INTERPRET=1 the model runner is the one that GPUs use, its kernels in Triton's slow interpreter.
"""

# ruff: noqa: E402
import functools
import os
import runpy
import sys

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(
    VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_WORKER_MULTIPROC_METHOD="fork", TORCHDYNAMO_DISABLE="1"
)

import torch

# The same paths on every processor.
torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
for name in ("nms", "qnms"):  # Qwen3.5 imports torchvision, whose compiled part is for CUDA.
    torch.library.define(
        f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
    )

INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
if INTERPRETED:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or vLLM would turn Triton off for want of a driver.

from vllm import _cpu_ops, triton_utils
from vllm.platforms.cpu import CpuPlatform

from tests.connectors.vllm.cpu.kernels import STAND_INS

vars(_cpu_ops).update(STAND_INS)
torch.ops._C.init_cpu_memory_env = lambda *_: None
CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: not INTERPRETED)
_adapt = CpuPlatform.check_and_update_config


def _adapt_less(_platform, config):
    asked = config.scheduler_config.async_scheduling, config.parallel_config.distributed_executor_backend
    had_triton, triton_utils.HAS_TRITON = triton_utils.HAS_TRITON, True
    try:
        _adapt(config)
    finally:
        triton_utils.HAS_TRITON = had_triton
    config.scheduler_config.async_scheduling, config.parallel_config.distributed_executor_backend = asked
    config.kernel_config.enable_jit_warmup = False
    config.compilation_config.custom_ops = ["none"]
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # So that children have the shim, and start at once.


CpuPlatform.check_and_update_config = classmethod(_adapt_less)

from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.models import registry
from vllm.utils import cpu_resource_utils
from vllm.utils.torch_utils import LayerNameType  # noqa: F401  The annotations that are copied below name it.

cpu_resource_utils.get_visible_memory_node = lambda *_: [0]  # Or each engine needs a NUMA node.
registry._run_in_subprocess = lambda inspect: inspect()
MambaMixer2.get_cache_checkpoint_alignment = lambda _: None  # Its checkpoint within a pass has no CPU path.


@functools.wraps(gdn_attention.cpu_gdn_attention_core)
def _in_any_dtype(qkv, b, a, output, name):
    context = gdn_attention.get_forward_context()
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(name)]
    if not context.attn_metadata:
        return
    arguments = layer, context.attn_metadata[layer.prefix], qkv, b, a, output
    if layer.num_spec:
        width = layer.conv1d.weight.shape[-1]
        gdn_attention._cpu_gdn_attention_spec_aware(*arguments, width, width - 1 + layer.num_spec)
    else:
        gdn_attention._cpu_gdn_attention_nonspec(*arguments)


gdn_attention.cpu_gdn_attention_core = _in_any_dtype


if INTERPRETED:
    from tests.connectors.vllm.cpu.interpreter import spare_the_interpreter

    spare_the_interpreter()


def run_module(module, *arguments):
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    run_module(*sys.argv[1:])
