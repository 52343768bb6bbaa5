"""Several sequences' caches as one, padded on the left, so that a pass takes a token of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kvcairn_engine.model.model import Model
from kvcairn_engine.model.snapshots import linear_states, shell_of


class Row(NamedTuple):
    """One sequence's cache while it is part of a batch's."""

    batch: Any
    number: int
    of: int
    length: int


def alone(cache: Any) -> Any:
    """A cache of one sequence. That of a row is made of views."""
    if not isinstance(cache, Row):
        return cache
    own, row = shell_of(cache.batch), slice(cache.number, cache.number + 1)
    for layer in own.layers:
        if getattr(layer, "keys", None) is not None:
            first = max(0, layer.keys.shape[2] - cache.length)
            layer.keys, layer.values = layer.keys[row, :, first:], layer.values[row, :, first:]
        _set_length(layer, cache.length)
        for _, tensors in linear_states(layer):
            tensors |= {at: tensor[row] for at, tensor in tensors.items() if tensor is not None}
    return own


def together(caches: Sequence[Any], lengths: Sequence[int]) -> Any:
    """These caches as one batch. Nothing is copied if these are the rows of one batch already."""
    first, count = caches[0], len(caches)
    if all(
        isinstance(c, Row) and c.batch is first.batch and c[1:3] == (n, count) for n, c in enumerate(caches)
    ):
        return first.batch
    caches = [alone(cache) for cache in caches]
    batch = shell_of(caches[0])
    for layer, *own in zip(batch.layers, *(cache.layers for cache in caches), strict=True):
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = _padded([o.keys for o in own]), _padded([o.values for o in own])
        _set_length(layer, max(lengths))
        for (_, tensors), *parts in zip(linear_states(layer), *map(linear_states, own), strict=True):
            used = [at for at, tensor in tensors.items() if tensor is not None]
            tensors |= {at: torch.cat([part[at] for _, part in parts]) for at in used}
    return batch


def rows_of(batch: Any, lengths: Sequence[int]) -> list[Row]:
    return [Row(batch, number, len(lengths), length) for number, length in enumerate(lengths)]


def _set_length(layer: Any, length: int) -> None:
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = length
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear = layer.cumulative_length_linear.new_tensor(length)


def _padded(tensors: list[torch.Tensor]) -> torch.Tensor:
    (_, heads, _, size), longest = tensors[0].shape, max(tensor.shape[2] for tensor in tensors)
    padded = tensors[0].new_zeros(len(tensors), heads, longest, size)
    for row, tensor in zip(padded, tensors, strict=True):
        row[:, longest - tensor.shape[2] :] = tensor[0]
    return padded


@torch.inference_mode()
def can_batch(model: Model) -> bool:
    """Whether the model's code minds the padding, and keeps the rows apart."""
    tokens = [token % model.vocabulary for token in range(3, 40)]
    prompts = [tokens[:5], tokens[5:]]
    lengths, caches = [len(p) for p in prompts], [model.forward(p, 0, None).cache for p in prompts]
    try:
        batched = model.forward_batch(tokens[:2], lengths, together(caches, lengths)).logits
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    apart = [
        model.forward([t], at, cache).logits for t, at, cache in zip(tokens, lengths, caches, strict=False)
    ]
    return model.agree(batched, torch.stack(apart))
