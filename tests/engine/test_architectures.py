"""A restore in another process continues bit for bit. Every model here has seeded weights."""

import subprocess
import sys

import pytest
import torch
import transformers
from transformers import cache_utils

import kvcairn
from kvcairn_cli.common.processes import start_node
from kvcairn_engine.engine import Engine
from kvcairn_engine.metrics import EngineMetrics
from kvcairn_engine.model.model import Model
from kvcairn_engine.model.snapshots import Snapshots
from kvcairn_engine.scheduling.checkpoints import Checkpoints
from kvcairn_engine.scheduling.generation import Request
from tests.engine import models
from tests.engine.restorer import PAGE_TOKENS, go_on
from tests.engine.rig import some_tokens
from tests.support import metric

# Around the first boundary a sliding window is not yet full; around the third it is.
LENGTHS = [pages * PAGE_TOKENS + offset for pages in (1, 3) for offset in (-1, 0, 1)]


def bits(tensors):
    return [tensor.numpy().tobytes() for tensor in tensors]


def run_and_capture(model, checkpoints, tokens, length):
    """A prompt, three decode steps, a capture, and on without a break."""
    resume, _ = checkpoints.restore(tokens, None)
    last = model.forward(tokens[: length - 3], 0, None)
    for at in range(length - 3, length):
        last = model.forward(tokens[at : at + 1], at, last.cache)
    capture = checkpoints.capture(
        "test",
        resume,
        tokens[:length],
        lambda: checkpoints.snapshots.take(last.cache, length, last.hidden[-1]),
    )
    logits = [last.logits, *go_on(model, last.cache, tokens, length)]
    capture.result()
    return logits


@pytest.fixture(scope="module")
def runs(folder_of, tmp_path_factory):
    """The uninterrupted logits, and those of another process from each tier."""
    scratch, cases, expected, restored = tmp_path_factory.mktemp("runs"), {}, {}, {}
    flags = ("--host-memory", "64Mi", "--disk", scratch / "disk", "--disk-size", "64Mi")

    def restore_elsewhere(node):
        files = [scratch / "cases.pt", scratch / "results.pt"]
        torch.save(cases, files[0])
        subprocess.run([sys.executable, "-m", "tests.engine.restorer", node.address, *files], check=True)
        return torch.load(files[1])

    with start_node(*flags) as node, kvcairn.connect(node.address, timeout=30) as cache:
        for folder in map(folder_of, models.ARCHITECTURES):
            model = Model.load(folder)
            checkpoints = Checkpoints(model, cache, PAGE_TOKENS, 4, EngineMetrics(), Snapshots(model))
            cases[folder] = {length: some_tokens(length + 6, seed=length) for length in LENGTHS}
            for length, tokens in cases[folder].items():
                expected[folder, length] = run_and_capture(model, checkpoints, tokens, length)
        restored["host"] = restore_elsewhere(node)
        assert metric(node, "disk_bytes_total", direction="read") == 0
        stored_bytes = metric(node, "received_bytes_total")
    with start_node(*flags) as node:
        restored["disk"] = restore_elsewhere(node)
        # Each entry once, in whole extents.
        assert stored_bytes <= metric(node, "disk_bytes_total", direction="read") < 2 * stored_bytes
    return expected, restored


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_logits_after_a_restore_are_bit_identical_and_a_zeroed_state_is_not(
    runs, folder_of, architecture, tier
):
    (expected, restored), folder = runs, folder_of(architecture)
    for length in LENGTHS:
        resumed_at, logits = restored[tier][folder, length, False]
        assert resumed_at == length
        assert bits(logits) == bits(expected[folder, length])
        _, control = restored[tier][folder, length, True]
        assert (control[1] - expected[folder, length][1]).abs().max() > 0.01


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_a_run_in_pieces_is_close_to_the_model_s_own_whole_pass(folder_of, architecture):
    model, tokens = Model.load(folder_of(architecture)), some_tokens(60, seed=0)
    pieces = go_on(model, model.forward(tokens[:41], 0, None).cache, tokens, 41)[-1]
    with torch.inference_mode():
        whole = model.module(torch.tensor([tokens]), use_cache=False).logits[0, -1]
    torch.testing.assert_close(pieces, whole, atol=1e-4, rtol=1e-3)


def generate(engine, prompt):
    generation = engine.start(Request(prompt, 6, ignore_eos=True), lambda _: None)
    while not generation.closed:
        engine.scheduler.step([generation])
    assert generation.end == "length"
    return generation


def test_a_cache_layer_of_an_unknown_kind_is_named_and_served_uncached(
    folder_of, node, connect, monkeypatch, caplog
):
    class NovelLayer(cache_utils.DynamicLayer):
        pass

    model, prompt = Model.load(folder_of("llama")), some_tokens(100, seed=0)
    expected = generate(Engine(model, None), prompt).tokens
    monkeypatch.setitem(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING, "full_attention", NovelLayer)
    engine = Engine(model, connect(node))
    assert "without the cache: cache layer 0 is a NovelLayer" in caplog.text
    for _ in range(2):
        generation = generate(engine, prompt)
        assert (generation.tokens, generation.cached_tokens) == (expected, 0)
    assert metric(node, "lookups_total") == metric(node, "stores_total") == 0


def test_a_rope_that_depends_on_the_total_length_is_served_uncached(tmp_path, node, connect, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert not Engine(
        Model.load(models.save("llama", tmp_path, rope_parameters=rope)), connect(node)
    ).checkpoints
    assert "dynamic rope" in caplog.text


def test_a_model_whose_code_ignores_its_state_in_a_longer_pass_is_served_uncached(
    tmp_path, node, connect, caplog
):
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
    assert not Engine(Model.load(models.save("jamba", tmp_path, **layers)), connect(node)).checkpoints
    assert "ignores the recurrent state" in caplog.text


def test_a_model_that_keeps_state_outside_its_cache_is_served_uncached(folder_of, node, connect, caplog):
    model, passes = Model.load(folder_of("llama")), iter(range(100))
    model.module.model.norm.register_forward_hook(lambda _module, _inputs, output: output + next(passes))
    assert not Engine(model, connect(node)).checkpoints
    assert "keeps state elsewhere" in caplog.text


def test_weights_are_named_by_their_content_and_not_by_their_path(tmp_path, node, connect):
    def space(folder, **options):
        return Engine(Model.load(str(folder), **options), connect(node)).checkpoints.space

    first, second = (models.save("llama", tmp_path / name) for name in "ab")
    assert space(first) == space(second) != space(first, dtype="float16")
    module = transformers.AutoModelForCausalLM.from_pretrained(first)
    module.model.norm.weight.data[0] += 1
    module.save_pretrained(second)
    assert space(first) != space(second)
