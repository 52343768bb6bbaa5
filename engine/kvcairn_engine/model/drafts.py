"""Speculative decoding with a model's MTP head.

The head's slot n is computed from token n's hidden vector and from token n + 1. So a sequence's last slot is
not decided by its own tokens: it is never stored, and is computed again after a restore.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpLayer, MtpModel

import kvcairn
from kvcairn_engine.errors import ModelError
from kvcairn_engine.model import batches
from kvcairn_engine.model.model import Model
from kvcairn_engine.model.snapshots import shell_of


@dataclass
class Draft:
    """One sequence's part of the head."""

    cache: Any
    slots: int = 0
    output: torch.Tensor | None = None  # Of the last slot.

    def stored(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token with the slot before it, and the first with zeros."""
        layer = batches.alone(self.cache).layers[0]
        keys, values = (
            torch.nn.functional.pad(t[0, :, : length - 1], (0, 0, 1, 0)) for t in (layer.keys, layer.values)
        )
        return keys, values


@contextlib.contextmanager
def recording(cache: Any, drafts: int) -> Iterator[None]:
    """Record one pass, so that `cache.crop` can take back its drafts. That must be called in the block."""
    cache.activate_past_recording(recurrent_states_to_keep=drafts)
    try:
        yield
    finally:
        for layer in cache.layers:
            layer.record_past = False


def _load_head(model: Model) -> Any:
    config = model.config
    config.num_mtp_layers = getattr(config, "num_mtp_layers", None) or getattr(
        config, "mtp_num_hidden_layers", 0
    )
    if not config.num_mtp_layers:
        raise ModelError("its configuration names no MTP head")
    if getattr(config, "layer_types", None) and not getattr(config, "mtp_layer_types", None):
        config.mtp_layer_types = ["full_attention"] * config.num_mtp_layers
    head = MtpModel.from_pretrained(model.module, device_map={"": model.module.device}).eval()
    kinds = getattr(head.config, "layer_types", None) or ["full_attention"]
    if type(head.layers[0]) is not MtpLayer or kinds[0] != "full_attention" or head.has_per_layer_rope:
        raise ModelError("its MTP head is not one plain attention layer")
    return head


class Drafter:
    """The head's first layer makes every draft, each from the one before. Raises ModelError if it cannot."""

    def __init__(self, model: Model, count: int) -> None:
        self.count, self._model = count, model
        try:
            self._head = _load_head(model)
            self._template = self._try()
        except Exception as error:  # Those of transformers share no narrower base.
            raise ModelError(f"this model cannot draft: {error}") from error
        keys, values = self._template.layers[0].keys, self._template.layers[0].values
        self.group = kvcairn.Group(
            1, keys.shape[1], keys.shape[3], keys.dtype, value_size=values.shape[3], kind="draft"
        )

    @torch.inference_mode()
    def _try(self) -> Any:
        model, tokens = self._model, [token % self._model.vocabulary for token in range(3, 15)]
        plain, cache = model.forward(tokens[:9], 0, None), model.forward(tokens[:8], 0, None).cache
        with recording(cache, 2):
            model.forward(tokens[8:11], 8, cache)
            cache.crop(-2)
        if not model.agree(
            model.forward(tokens[9:10], 9, cache).logits, model.forward(tokens[9:10], 9, plain.cache).logits
        ):
            raise ModelError("its code cannot take back a rejected draft")
        self.feed(draft := Draft(MtpCache(config=self._head.config)), plain.hidden, tokens[1:10])
        return draft.cache

    def start(self, stored: tuple[torch.Tensor, torch.Tensor] | None = None) -> Draft:
        cache = shell_of(self._template)
        layer, slots = cache.layers[0], stored[0].shape[1] - 1 if stored else 0
        parts = stored or (layer.keys[0], layer.values[0])
        layer.keys, layer.values = (
            part[None, :, 1 : slots + 1].to(self._model.module.device) for part in parts
        )
        return Draft(cache, slots)

    def _run(
        self, cache: Any, slots: Sequence[int], hidden: torch.Tensor, tokens: Sequence[Sequence[int]]
    ) -> torch.Tensor:
        """Run the head. `hidden` is [sequences, new slots, size]."""
        head, device, new = self._head, self._model.module.device, hidden.shape[1]
        embedded = head.embed_tokens(torch.tensor(tokens, device=device))
        had, ahead = torch.tensor(slots, device=device)[:, None], torch.arange(new, device=device)
        # transformers' own masks for this head know no padding.
        places = torch.arange(max(slots) + new, device=device) - max(slots)
        seen = (places >= -had[:, :, None]) & (places <= ahead[:, None])
        mask = embedded.new_zeros(seen.shape).masked_fill(~seen, torch.finfo(embedded.dtype).min)[:, None]
        positions = had + ahead + 1
        axes = positions.expand(3, -1, -1) if hasattr(head.rotary_emb, "mrope_section") else positions
        rotation = head.rotary_emb(embedded, position_ids=axes)
        output: torch.Tensor = head.layers[0](embedded, hidden.to(device), rotation, mask, positions, cache)
        return head.shared_post_norm(output) if head.use_shared_post_norm else output

    def feed(self, draft: Draft, hidden: torch.Tensor, next_tokens: Sequence[int]) -> None:
        draft.cache = batches.alone(draft.cache)
        draft.output = self._run(draft.cache, [draft.slots], hidden[None], [next_tokens])[0, -1]
        draft.slots += len(next_tokens)

    def repair(
        self, drafts: Sequence[Draft], hidden: Sequence[torch.Tensor], next_tokens: Sequence[int]
    ) -> None:
        """The last slot of each restored sequence, in one pass."""
        slots = [draft.slots for draft in drafts]
        batch = batches.together([draft.cache for draft in drafts], slots)
        outputs = self._run(
            batch, slots, torch.stack(list(hidden))[:, None], [[token] for token in next_tokens]
        )
        for draft, row, output in zip(
            drafts, batches.rows_of(batch, [n + 1 for n in slots]), outputs, strict=True
        ):
            draft.cache, draft.slots, draft.output = row, row.length, output[0]

    def propose(self, draft: Draft, count: int) -> list[int]:
        """Guess the next tokens. The drafts' own slots go into a copy, since they are only guesses."""
        assert draft.output is not None
        guess, tokens = Draft(shell_of(batches.alone(draft.cache)), draft.slots, draft.output), list[int]()
        while len(tokens) < count:
            assert guess.output is not None
            if tokens:
                self.feed(guess, guess.output[None], tokens[-1:])
            tokens.append(int(self._head.shared_head(guess.output).argmax()))
        return tokens
