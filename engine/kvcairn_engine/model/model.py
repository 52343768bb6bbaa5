"""A transformers model: loading it, naming its weights, and running it."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import transformers
from transformers.utils.hub import cached_file

from kvcairn.util.weights import content_digest
from kvcairn_engine.errors import ModelError

# These give an image's tokens plain positions and causal attention, so a prompt can be cut anywhere.
VISION_MODELS = ("llava",)


class Pass(NamedTuple):
    """The result of a forward pass."""

    logits: torch.Tensor  # For the next token; in a batch, or where all are asked for, one row for each.
    hidden: torch.Tensor  # [tokens, hidden size], as the output head takes it.
    cache: Any


def _identify(name: str, revision: str | None) -> tuple[str, str | None]:
    """A name that changes whenever the weights do, and the hub commit to load."""
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise ModelError(f"the folder {name} has no config.json, so it holds no transformers model")
        if revision:
            raise ModelError(f"--revision is for a model on the hub, and {name} is a folder")
        return f"local@{content_digest(Path(name))}", None
    if name.startswith(("/", ".", "~")):
        raise ModelError(f"there is no model folder at {name}")
    commit = Path(str(cached_file(name, "config.json", revision=revision))).parent.name
    return f"{name}@{commit}", commit


class Model:
    """A loaded transformers model. One thread at a time may run it."""

    def __init__(self, module: Any, tokenizer: Any, weights: str, processor: Any = None) -> None:
        self.processor = processor  # For images, if the model takes them.
        self.module = module.eval()
        self.tokenizer = tokenizer
        self.weights = weights
        self.config = module.config.get_text_config(decoder=True)
        self.vocabulary: int = module.get_input_embeddings().weight.shape[0]
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)
        configured = module.generation_config.eos_token_id
        ends = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
        self.end_tokens = {token for token in ends if token is not None}
        rope = getattr(self.config, "rope_parameters", None) or {}
        kinds = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
        self.rope_follows_length = bool(kinds & {"dynamic", "longrope"})
        self._arguments = set(inspect.signature(module.forward).parameters)
        if "cache" not in self._arguments:
            raise ModelError(
                f"{type(module).__name__} takes no `cache`, so it cannot be run a token at a time"
            )
        self._body_output: Any = None
        module.base_model.register_forward_hook(self._keep_body_output)

    @classmethod
    def load(cls, name: str, revision: str | None = None, dtype: str = "auto", device: str = "cpu") -> Self:
        if dtype == "auto" and device == "cpu":
            dtype = "float32"  # Without AVX-512, bfloat16 is about a hundred times slower.
        try:
            weights, commit = _identify(name, revision)
            tokenizer, processor = transformers.AutoTokenizer.from_pretrained(name, revision=commit), None
            kind: Any = transformers.AutoModelForCausalLM
            if transformers.AutoConfig.from_pretrained(name, revision=commit).model_type in VISION_MODELS:
                kind = transformers.AutoModelForImageTextToText
                processor = transformers.AutoProcessor.from_pretrained(name, revision=commit)
                tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
            module = kind.from_pretrained(name, revision=commit, dtype=dtype)
            if commit:  # An MTP head is loaded from here, and must be of the same commit.
                module.config.name_or_path = str(
                    Path(str(cached_file(name, "config.json", revision=commit))).parent
                )
            return cls(module.to(device), tokenizer, weights, processor)
        except ModelError:
            raise
        except Exception as error:  # Hub, file, format and device errors share no narrower base.
            raise ModelError(f"cannot load the model {name}: {' '.join(str(error).split())}") from error

    def settings(self) -> dict[str, Any]:
        """What decides the cached bytes, besides the weights."""
        config = self.module.config.to_dict()
        config.pop("_name_or_path", None)
        return {
            "engine": f"kvcairn serve on transformers {transformers.__version__}",
            "config": config,
            "dtype": str(self.module.dtype),
        }

    def _keep_body_output(self, _module: Any, _inputs: Any, output: Any) -> None:
        self._body_output = output

    @torch.inference_mode()
    def forward(
        self, tokens: list[int], start: int, cache: Any, features: Mapping[int, torch.Tensor] | None = None
    ) -> Pass:
        """Run `tokens`, which follow the `start` tokens in `cache`. With no cache the model makes its own.

        `features` are those of images, by the position where each starts.
        """
        inputs = {"input_ids": self._tensor([tokens])}
        if features:
            embedded = self.module.get_input_embeddings()(inputs.pop("input_ids"))
            for at, rows in features.items():
                own = rows[max(0, start - at) : start + len(tokens) - at]
                embedded[0, max(0, at - start) :][: len(own)] = own
            inputs["inputs_embeds"] = embedded
        logits, hidden, cache = self._run([start], len(tokens), cache, 1, inputs)
        return Pass(logits[0, -1], hidden[0], cache)

    def forward_all(self, tokens: list[int], start: int, cache: Any) -> Pass:
        logits, hidden, cache = self._run(
            [start], len(tokens), cache, 0, {"input_ids": self._tensor([tokens])}
        )
        return Pass(logits[0], hidden[0], cache)

    def forward_batch(self, tokens: list[int], lengths: Sequence[int], cache: Any) -> Pass:
        """Run one token for each row of `cache`, whose rows have these lengths and are padded on the left."""
        inputs, longest = {"input_ids": self._tensor(tokens)[:, None]}, max(lengths)
        if min(lengths) < longest:
            padding = longest - self._tensor(lengths)[:, None]
            inputs["attention_mask"] = (torch.arange(longest + 1, device=padding.device) >= padding).long()
        logits, hidden, cache = self._run(lengths, 1, cache, 1, inputs)
        return Pass(logits[:, -1], hidden[:, -1], cache)

    def _tensor(self, numbers: Any) -> torch.Tensor:
        return torch.tensor(numbers, device=self.module.device)

    @torch.inference_mode()
    def _run(self, starts: Sequence[int], count: int, cache: Any, kept: int, inputs: dict[str, Any]) -> Pass:
        positions = self._tensor(starts)[:, None] + torch.arange(count, device=self.module.device)
        optional = {"position_ids": positions, "logits_to_keep": kept}
        known = {name: value for name, value in optional.items() if name in self._arguments}
        output = self.module(cache=cache, use_cache=True, **inputs, **known)
        if getattr(output, "cache", None) is None:
            raise ModelError(
                f"{type(self.module).__name__} returns no cache, so it cannot be run a token at a time"
            )
        body, self._body_output = self._body_output, None
        # A model that calls past its base model gives no hidden vectors, and is served uncached.
        if body is not None:
            self._body_type = type(body)
        return Pass(output.logits, torch.empty(1, 0) if body is None else body[0], output.cache)

    @torch.inference_mode()
    def look(self, pixels: torch.Tensor) -> torch.Tensor:
        """An image's features: a row for each of its tokens."""
        pixels = pixels.to(self.module.device, self.module.dtype)
        features: torch.Tensor = self.module.get_image_features(
            pixel_values=pixels, return_dict=True
        ).pooler_output[0]
        return features

    @torch.inference_mode()
    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """The logits for a hidden vector, or for each row of several.

        Models scale or cap their logits in their own `forward`, so that runs, on a shallow copy of the model
        whose body only returns `hidden`.
        """
        rows = hidden.to(self.module.device).reshape(-1, 1, hidden.shape[-1])
        body = copy.copy(self.module.base_model)
        body.forward = lambda *_, **__: self._body_type(last_hidden_state=rows)
        module = copy.copy(self.module)
        module._modules = {**module._modules, module.base_model_prefix: body}  # noqa: SLF001
        logits: torch.Tensor = module(input_ids=self._tensor([[0]] * len(rows))).logits
        self._body_output = None
        return logits.reshape(*hidden.shape[:-1], -1)

    def agree(self, logits: torch.Tensor, others: torch.Tensor) -> bool:
        """Whether they differ by no more than rounding in the model's dtype explains."""
        allowed = torch.finfo(self.module.dtype).eps ** 0.5 * float(others.abs().max())
        return bool((logits - others).abs().max() <= allowed)
