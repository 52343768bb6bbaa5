"""Between a transformers cache and what kvcairn stores.

Full attention, MLA included, is paged. Everything else is state: recurrences, convolutions, sliding
windows, and the last hidden vector.
"""

import copy
from itertools import groupby
from typing import Any, NamedTuple

import torch
from transformers import cache_utils

import kvcairn
from kvcairn_engine.errors import Uncacheable
from kvcairn_engine.model.model import Model

HIDDEN = "hidden"


class _LayerKind(NamedTuple):
    """What a kind of layer keeps between tokens."""

    paged: bool = False
    window: bool = False
    linear: bool = False


# By exact type: a subclass may keep more than we would store.
_KINDS: dict[type, _LayerKind] = {
    cache_utils.DummyLayer: _LayerKind(),
    cache_utils.DynamicLayer: _LayerKind(paged=True),
    cache_utils.DynamicSlidingWindowLayer: _LayerKind(window=True),
    cache_utils.LinearAttentionLayer: _LayerKind(linear=True),
    cache_utils.LinearAttentionAndFullAttentionLayer: _LayerKind(paged=True, linear=True),
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer: _LayerKind(window=True, linear=True),
}


class Snapshot(NamedTuple):
    """A sequence at `length`. Later steps do not change it."""

    length: int
    kv: list[tuple[torch.Tensor, torch.Tensor]]
    state: dict[str, torch.Tensor]


class Snapshots:
    """Takes and restores one model's snapshots. Raises Uncacheable unless a trial restore is exact."""

    def __init__(self, model: Model) -> None:
        if model.rope_follows_length:
            raise Uncacheable("with dynamic rope or longrope, a token's KV depends on how many follow it")
        self._device = model.module.device
        trial = [token % model.vocabulary for token in range(3, 11)]
        first = model.forward(trial, 0, None)
        if type(first.cache) is not cache_utils.DynamicCache:
            raise Uncacheable(
                f"its cache is a {type(first.cache).__name__}, a kind that kvcairn does not know"
            )
        for number, layer in enumerate(first.cache.layers):
            if type(layer) not in _KINDS:
                raise Uncacheable(
                    f"cache layer {number} is a {type(layer).__name__}, a kind that kvcairn does not know"
                )
        if not first.hidden.numel():
            raise Uncacheable("its last hidden vector cannot be read")
        # A restored cache starts as a copy of one that has run, so that its flags are the model's own.
        self._template: Any = copy.deepcopy(first.cache)
        self._kinds = [
            _KINDS[type(layer)] if _is_used(layer) else _LayerKind() for layer in first.cache.layers
        ]
        self.layout = self._layout(hasattr(model.config, "kv_lora_rank"))

        snapshot = self.take(first.cache, len(trial), first.hidden[-1])
        # The two runs below agree on a wrong result if the model ignores its state, as Mamba-1's code does.
        disturbed = {
            kind: model.forward(trial, len(trial), self.restore(_disturbed(snapshot, kind))).logits
            for kind in ("recurrent", "conv")
            if any(f".{kind}." in name for name in snapshot.state)
        }
        restored = model.forward(trial, len(trial), self.restore(snapshot))
        continued = model.forward(trial, len(trial), first.cache)
        if not torch.equal(restored.logits, continued.logits):
            raise Uncacheable("a trial restore did not continue bit for bit, so it keeps state elsewhere")
        for kind, logits in disturbed.items():
            if torch.equal(logits, continued.logits):
                raise Uncacheable(f"its code ignores the {kind} state in a pass over several tokens")
        # Not bit for bit: a matrix product may round by where its input lies in memory.
        if not torch.allclose(model.head(snapshot.state[HIDDEN]), first.logits, rtol=1e-2, atol=1e-3):
            raise Uncacheable("its output head does not work from the last hidden vector alone")

    def _layout(self, mla: bool) -> kvcairn.Layout:
        paged = [layer for layer, kind in zip(self._template.layers, self._kinds, strict=True) if kind.paged]
        if any(layer.keys.ndim != 4 or layer.keys.shape[:3] != layer.values.shape[:3] for layer in paged):
            raise Uncacheable("its keys and values are not [batch, heads, tokens, size] alike")
        shapes = [(p.keys.shape[1], p.keys.shape[3], p.values.shape[3], p.keys.dtype) for p in paged]
        groups = [
            kvcairn.Group(
                len(list(same)), heads, size, dtype, value_size=value_size, kind="mla" if mla else "attention"
            )
            for (heads, size, value_size, dtype), same in groupby(shapes)
        ]
        return kvcairn.Layout(
            groups=groups, recurrent=any(kind.window or kind.linear for kind in self._kinds)
        )

    def take(self, cache: Any, length: int, hidden: torch.Tensor) -> Snapshot:
        """Take a snapshot. With a recurrent layout, `length` must be all that `cache` has seen."""
        kv, state = [], {HIDDEN: hidden.clone()}
        for number, (layer, kind) in enumerate(zip(cache.layers, self._kinds, strict=True)):
            # Each step replaces the keys and values, but writes into the linear states.
            if kind.paged:
                kv.append((layer.keys[0, :, :length], layer.values[0, :, :length]))
            if kind.window:
                state[f"{number}.keys"], state[f"{number}.values"] = layer.keys, layer.values
            if kind.linear:
                state[f"{number}.count"] = layer.cumulative_length_linear.clone()
                for name, tensors in linear_states(layer):
                    state |= {f"{number}.{name}.{i}": t.clone() for i, t in tensors.items() if t is not None}
        return Snapshot(length, kv, state)

    def restore(self, snapshot: Snapshot) -> Any:
        """A cache that owns the snapshot's tensors."""
        state = {name: tensor.to(self._device) for name, tensor in snapshot.state.items()}
        pages = iter(snapshot.kv)
        cache = shell_of(self._template)
        for number, (layer, kind) in enumerate(zip(cache.layers, self._kinds, strict=True)):
            if kind.paged:
                layer.keys, layer.values = (
                    part[None, :, : snapshot.length].to(self._device) for part in next(pages)
                )
            if kind.window:
                layer.keys, layer.values = state[f"{number}.keys"], state[f"{number}.values"]
                layer.cumulative_length = snapshot.length
            if kind.linear:
                layer.cumulative_length_linear = state[f"{number}.count"]
                for name, tensors in linear_states(layer):
                    tensors |= {i: state[f"{number}.{name}.{i}"] for i, t in tensors.items() if t is not None}
        return cache


def empty_kv(layout: kvcairn.Layout, length: int) -> list[tuple[torch.Tensor, ...]]:
    """Allocate KV layer by layer, so that the next pass frees each as it extends it.

    torch reuses that memory.
    """
    return [
        tuple(torch.empty((g.kv_heads, length, size), dtype=getattr(torch, g.dtype)) for size in g.part_sizes)
        for g in layout.groups
        for _ in range(g.layers)
    ]


def _disturbed(snapshot: Snapshot, kind: str) -> Snapshot:
    state = {
        name: tensor + 10 if f".{kind}." in name else tensor.clone()
        for name, tensor in snapshot.state.items()
    }
    return snapshot._replace(state=state)


def _is_used(layer: Any) -> bool:
    """A layer that shares another's KV stays empty."""
    return getattr(layer, "keys", None) is not None or hasattr(layer, "conv_states")


def linear_states(layer: Any) -> list[tuple[str, dict[int, Any]]]:
    is_linear = hasattr(layer, "conv_states")
    return [("conv", layer.conv_states), ("recurrent", layer.recurrent_states)] if is_linear else []


def shell_of(cache: Any) -> Any:
    """Another cache with the same tensors, which can be replaced in it alone."""
    shell = copy.copy(cache)
    shell.layers = [_shallow_copy(layer) for layer in cache.layers]
    return shell


def _shallow_copy(layer: Any) -> Any:
    duplicate = copy.copy(layer)
    vars(duplicate).update(
        {name: value.copy() for name, value in vars(layer).items() if isinstance(value, dict)}
    )
    return duplicate
