"""OpenAI's request bodies, and the generations that each asks for."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, StrictInt, model_validator

from kvcairn_engine.errors import BadRequest
from kvcairn_engine.http.chat import chat_prompt, encode
from kvcairn_engine.model.images import Image, place_images
from kvcairn_engine.model.model import Model
from kvcairn_engine.model.sampling import Sampling
from kvcairn_engine.scheduling.generation import Request

MAX_CHOICES = 128
MAX_STOPS, MAX_TEXT_CHARACTERS = 64, 1024  # The model's thread looks for each stop after each token.
# The reply's limit where neither the request nor the model sets one.
_OPEN_ENDED_TOKENS = 4096

Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Positive = Annotated[int, Field(ge=1)]
ShortText = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]


# Other engines' fields. A restored token has no logits, hidden states or experts, and beams share no cache.
_GATES = {
    "beam search": ("use_beam_search", "num_beams"),
    "prompt logprobs": ("prompt_logprobs",),
    "prompt embeddings": ("prompt_embeds",),
    "returned logits": ("return_logits", "output_logits"),
    "a loss": ("return_loss", "labels"),
    "hidden states": ("return_hidden_states", "output_hidden_states"),
    "routed experts": ("return_routed_experts", "output_router_logits"),
}


class Prompt(NamedTuple):
    """A prompt in tokens, with its images."""

    tokens: list[int]
    history: int = 0  # Where a chat's history ends in them.
    images: tuple[Image, ...] = ()


class StreamOptions(BaseModel):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = None


class Body(BaseModel):
    """The fields that completions and chats share.

    Unknown fields are ignored. Those of OpenAI's that would change the answer are served or refused.
    """

    max_tokens: Positive | None = None
    n: Positive = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stop: ShortText | Annotated[list[ShortText], Field(max_length=MAX_STOPS)] = []
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These four are vLLM's.
    top_k: int = 0
    ignore_eos: bool = False
    cache_salt: ShortText | None = None
    session_id: ShortText | None = None
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for what, names in _GATES.items():
            for name in names:
                if (
                    (value := body.get(name)) is not None
                    and value is not False
                    and (name, value) != ("num_beams", 1)
                ):
                    raise ValueError(f"{name} asks for {what}, which this engine does not serve")
        return {name: value for name, value in body.items() if value is not None}

    def prompts(self, model: Model) -> list[Prompt]:
        raise NotImplementedError

    def alternatives(self) -> int | None:
        raise NotImplementedError

    def requests(self, model: Model, response_id: str) -> list[Request]:
        """One for each choice, in order."""
        self._check_choices(1)
        prompts = self.prompts(model)
        _check_tokens("logit_bias", list(self.logit_bias), model)
        stop = tuple(text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text)
        return [
            Request(
                prompt,
                self._limit(prompt, model),
                self._sampling(choice),
                stop,
                self.ignore_eos,
                history,
                self.cache_salt,
                response_id,
                images,
                self.session_id,
            )
            for prompt, history, images in prompts
            for choice in range(self.n)
        ]

    def _check_choices(self, prompts: int) -> None:
        if prompts * self.n > MAX_CHOICES:
            raise BadRequest(f"a request can have {MAX_CHOICES} choices, not {prompts * self.n}")

    def _sampling(self, choice: int) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=None if self.seed is None else self.seed + choice,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            logprobs=self.alternatives(),
        )

    def _limit(self, prompt: list[int], model: Model) -> int:
        if not prompt:
            raise BadRequest("the prompt is empty")
        _check_tokens("the prompt", prompt, model)
        if model.context is None:
            return self.max_tokens or _OPEN_ENDED_TOKENS
        if len(prompt) + (self.max_tokens or 1) > model.context:
            raise BadRequest(
                f"the model's maximum context length is {model.context} tokens, and this request needs "
                f"{len(prompt)} for the prompt and {self.max_tokens or 1} for the reply"
            )
        return self.max_tokens or model.context - len(prompt)


def _check_tokens(name: str, tokens: list[int], model: Model) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocabulary:
            raise BadRequest(
                f"{name} has the token {token}, and this model's are 0 to {model.vocabulary - 1}"
            )


class CompletionBody(Body):
    """The body of `/v1/completions`."""

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: Positive | None = 16
    logprobs: Alternatives | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def prompts(self, model: Model) -> list[Prompt]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: Any = [self.prompt] if single else self.prompt
        self._check_choices(len(prompts))
        try:
            return [
                Prompt(encode(model.tokenizer, p, model.context) if isinstance(p, str) else p)
                for p in prompts
            ]
        except (TypeError, ValueError) as error:
            raise BadRequest(f"the prompt is not valid Unicode text: {error}") from error

    def alternatives(self) -> int | None:
        return self.logprobs


class TextFormat(BaseModel):
    """OpenAI's `response_format`, of which only text is served."""

    type: Literal["text"]


class ChatBody(Body):
    """The body of `/v1/chat/completions`."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] = "auto"
    function_call: Literal["auto", "none"] = "auto"
    modalities: list[Literal["text"]] = []
    response_format: TextFormat | None = None
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    def model_post_init(self, _context: Any, /) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    def prompts(self, model: Model) -> list[Prompt]:
        if "chat_template" in self.chat_template_kwargs:
            raise BadRequest("a request cannot replace the chat template")
        options, urls = {**self.chat_template_kwargs, "tools": self.tools}, list[Any]()
        tokens, history = chat_prompt(
            model.tokenizer, self.messages, options, urls if model.processor else None, model.context
        )
        if not model.processor:
            return [Prompt(tokens, history)]
        tokens, history, images = place_images(model.processor, tokens, history, urls)
        return [Prompt(tokens, history, tuple(images))]

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
