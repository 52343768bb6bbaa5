"""In vLLM's worker: once this is imported, the KV memory is spoilt after each load, which still succeeds."""

import math

import torch

import kvcairn

_register, _load, _tensors = kvcairn.Cache.register, kvcairn.Buffers.load, []


class Zeros:
    """For `--worker-extension-cls`, which imports this module in the right process, forked or spawned."""


class NotANumber:
    """Likewise. vLLM makes the one that is named a base of its worker."""


def _register_and_note(cache, space, layers, **options):
    _tensors[:] = [buffer.tensor for buffer in layers.values()]
    return _register(cache, space, layers, **options)


def _load_and_spoil(*arguments, **options):
    transfer = _load(*arguments, **options)
    transfer.wait()
    with torch.inference_mode():
        for tensor in _tensors:
            tensor.fill_(math.nan if NotANumber.__subclasses__() else 0)
    if _tensors[0].is_cuda:
        torch.cuda.synchronize()
    return transfer


kvcairn.Cache.register, kvcairn.Buffers.load = _register_and_note, _load_and_spoil
