import pytest
import torch

from kvcairn_engine.engine import Engine, Options
from kvcairn_engine.model.model import Model
from kvcairn_engine.model.sampling import Sampling
from kvcairn_engine.scheduling.generation import Request
from tests.support import wait_for


def some_tokens(count, seed):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


class Rig:
    """An engine that a test steps itself, and whose passes through the model's layers are recorded."""

    def __init__(self, folder, cache, **options):
        self.model, self.cache, self.shapes = Model.load(folder), cache, []
        self.engine = Engine(self.model, cache, Options(**{"page_tokens": 16} | options))
        self.model.module.get_decoder().layers[0].register_forward_hook(
            lambda _module, inputs, _output: self.shapes.append(tuple(inputs[0].shape[:2]))
        )

    @property
    def passes(self):
        return [tokens for _, tokens in self.shapes]

    def start(self, prompt, max_tokens=1, **options):
        news = []
        generation = self.engine.start(
            Request(prompt, max_tokens, **{"ignore_eos": True} | options), news.append
        )
        generation.news = news
        return generation

    def step(self, *generations):
        self.engine.scheduler.step([generation for generation in generations if not generation.closed])

    def finish(self, *generations):
        while not all(generation.closed for generation in generations):
            self.step(*generations)
        for generation in generations:
            if generation.news[-1]:
                raise generation.news[-1]

    def generate(self, prompt, max_tokens=1, **options):
        self.shapes.clear()
        self.finish(generation := self.start(prompt, max_tokens, **options))
        self.steps = generation.news[:-1]
        return generation

    def resumes_at(self, tokens):
        wait_for(lambda: not self.engine.checkpoints._capturing)
        with self.cache.match(self.engine.checkpoints.space, tokens) as hit:
            return hit.length

    def count(self, name, **labels):
        return self.engine.metrics.registry.get_sample_value(f"kvcairn_engine_{name}_total", labels) or 0

    def captures(self, place, outcome):
        return self.count("captures", place=place, outcome=outcome)

    def assert_resumes_truly(self, tokens):
        """What was published for these tokens is their state, and not that of some more."""
        sampling = Sampling(logprobs=0)
        assert self.generate([*tokens, 7], sampling=sampling).cached_tokens == len(tokens)
        cold = self.model.forward([*tokens, 7], 0, None).logits.log_softmax(-1)
        assert self.steps[0].sample.logprob == pytest.approx(float(cold.max()), abs=1e-4)
