"""Speculative decoding, with a tiny hybrid and an MTP head that are trained here."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from kvcairn_engine.errors import ModelError
from kvcairn_engine.model.drafts import Drafter
from kvcairn_engine.model.sampling import Sampling
from kvcairn_engine.roles import Role
from tests.engine import models
from tests.engine.test_scheduler import SEEDED, assert_same

WORDS = ["cairn ", "stone ", "on ", "path ", "hill "]
GREEDY = Sampling(logprobs=0)
PUBLISHED_NAMES = {
    "layers.0.eh_proj": "fc",
    "layers.0.enorm": "pre_fc_norm_embedding",
    "layers.0.hnorm": "pre_fc_norm_hidden",
    "layers.0.post_norm": "norm",
    ".mtp_block": "",
}


def text(length, seed):
    """Within a word the next letter is certain, and between words it is not."""
    chosen = torch.randint(len(WORDS), (length,), generator=torch.Generator().manual_seed(seed))
    return models.byte_tokenizer().encode("".join(WORDS[at] for at in chosen))[:length]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = models.save(
        "qwen3_5_text", tmp_path_factory.mktemp("trained"), mtp_num_hidden_layers=1, **layers
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    head = MtpModel(model, 1)
    optimiser = torch.optim.Adam({*model.parameters(), *head.parameters()}, 5e-3)
    corpus, loss_of = torch.tensor(text(60 * 8 * 32, 0)).view(60, 8, 32), torch.nn.functional.cross_entropy
    for tokens in corpus:
        hidden = model.model(tokens, use_cache=False).last_hidden_state
        positions = torch.arange(1, 31).expand(1, 8, -1)
        drafted = head.forward_layer(0, hidden[:, :-2], positions, None, input_ids=tokens[:, 1:-1])
        loss = loss_of(model.lm_head(hidden[:, :-1]).mT, tokens[:, 1:]) + loss_of(
            model.lm_head(drafted).mT, tokens[:, 2:]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    del model.config.num_mtp_layers, model.config.mtp_layer_types  # As Qwen publishes it.
    model.save_pretrained(folder)
    weights = load_file(file := Path(folder, "model.safetensors"))
    for name, tensor in head.layers.state_dict(prefix="layers.").items():
        for ours, theirs in PUBLISHED_NAMES.items():
            name = name.replace(ours, theirs)
        weights[f"mtp.{name}"] = tensor
    save_file({name: tensor.clone() for name, tensor in weights.items()}, file)
    return folder


@pytest.fixture
def drafting(rig, trained):
    return lambda **options: rig(folder=trained, **{"draft_tokens": 3, "chunk_tokens": 32} | options)


def draft_slots(generation):
    return torch.cat(generation.draft.stored(generation.computed + 1), -1)


@pytest.mark.parametrize(
    "sampling", [Sampling(frequency_penalty=1.0, logprobs=0), SEEDED], ids=["greedy", "seeded"]
)
def test_drafts_chunks_and_a_restore_give_the_plain_run_s_tokens(drafting, sampling):
    plain, writer, reader = drafting(draft_tokens=0, chunk_tokens=0, cached=False), drafting(), drafting()
    first = writer.generate(text(110, 1), 30, sampling=sampling)
    assert_same(first, plain.generate(first.request.prompt, 30, sampling=sampling))
    assert writer.passes[:4] == [32, 32, 32, 14] and len(writer.passes) < 4 + 29
    assert writer.resumes_at(first.tokens) == 139

    second = reader.generate(first.tokens + text(70, 2), 30, sampling=sampling)
    assert second.cached_tokens == 139
    assert_same(second, plain.generate(second.request.prompt, 30, sampling=sampling))
    for each in (writer, reader):
        assert each.count("drafts", outcome="accepted") > 0 and each.count("drafts", outcome="rejected") > 0


def test_a_hand_over_brings_the_drafts_along(drafting):
    prefill, decode, prompt = drafting(role=Role.PREFILL), drafting(role=Role.DECODE), text(70, 6)
    assert prefill.resumes_at(prefill.generate(prompt, 20).tokens) == 70 and not prefill.steps
    generation = decode.generate(prompt, 20, sampling=SEEDED)
    assert generation.cached_tokens == 70 and decode.count("drafts", outcome="accepted") > 0
    assert_same(generation, drafting(draft_tokens=0, cached=False).generate(prompt, 20, sampling=SEEDED))


def test_restored_drafts_are_repaired_in_one_pass_for_whichever_token_follows(drafting, monkeypatch):
    writer, reader, cold = drafting(), drafting(), drafting(chunk_tokens=0, cached=False)
    stored = [text(length, length) for length in (1, 70, 90)]
    for prompt in stored:
        writer.resumes_at(writer.generate(prompt).tokens)
    # The first two go on with another token than was sampled, and the last is head-only.
    prompts, repairs, repair = [[*stored[0], 7, 8], [*stored[1], 9], stored[2]], [], Drafter.repair
    monkeypatch.setattr(
        Drafter, "repair", lambda *arguments: repairs.append(len(arguments[1])) or repair(*arguments)
    )
    restored = [reader.start(prompt, 9) for prompt in prompts]
    reader.step(*restored)
    assert repairs == [3] and [each.cached_tokens for each in restored] == [1, 70, 90]
    for generation in restored:
        cold.step(reference := cold.start(generation.request.prompt, 9))
        torch.testing.assert_close(draft_slots(generation), draft_slots(reference), atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(generation.draft.output, reference.draft.output, atol=1e-4, rtol=1e-3)


def test_our_calls_of_the_head_are_transformers_own(drafting):
    one, prompt = drafting(cached=False), text(50, 3)
    one.step(generation := one.start(prompt, 9))
    one.step(generation)
    with torch.inference_mode():
        hidden, positions = one.model.forward(prompt, 0, None).hidden[None], torch.arange(1, 51)[None, None]
        theirs = one.engine._drafter._head.forward_layer(
            0, hidden, positions, None, torch.tensor([generation.tokens[1:]])
        )
    torch.testing.assert_close(generation.draft.output, theirs[0, -1], atol=1e-4, rtol=1e-3)


def test_no_pass_runs_past_the_limit_and_a_stop_inside_an_accepted_run_saves_its_own_state(drafting):
    one, tokenizer = drafting(), models.byte_tokenizer()
    prompt = text(20, 4) + tokenizer.encode(" c")
    assert tokenizer.decode(one.generate(prompt, 5, salt="a").tokens[22:]) == "airn "
    assert one.passes == [22, 4]  # All three drafts stood.
    one.generate(prompt, 3, salt="b")
    assert one.passes == [22, 2]

    one.model.end_tokens = set(tokenizer.encode("r"))
    generation = one.generate(prompt, 20, ignore_eos=False)
    assert (one.passes, generation.replied, one.resumes_at(generation.tokens)) == ([22, 4], 3, 24)
    one.assert_resumes_truly(generation.tokens[:24])

    generation = one.generate([5, *prompt], 20, stop=("rn",))
    assert "".join(step.text for step in one.steps) == "ai" and one.resumes_at(generation.tokens) == 25
    one.assert_resumes_truly(generation.tokens[:25])


def test_whole_pages_of_an_attention_model_bring_their_drafts_too(rig, tmp_path, monkeypatch):
    folder = models.save("deepseek_v3", tmp_path, num_mtp_layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    weights = load_file(file := Path(folder, "model.safetensors"))
    head = MtpModel(model, 1).layers.state_dict(prefix="mtp.layers.")
    save_file({name: tensor.clone() for name, tensor in (weights | head).items()}, file)
    monkeypatch.setattr(
        type(model), "_keys_to_ignore_on_load_unexpected", ["^mtp"]
    )  # Published ones are layer 61.
    one, prompt = rig(folder=folder, draft_tokens=2), text(60, 5)
    one.resumes_at(one.generate(prompt).tokens)
    restored, cold = (
        one.start([*prompt[:32], 1, 2], 6, salt=salt, sampling=GREEDY) for salt in (None, "cold")
    )
    one.step(restored, cold)
    assert restored.cached_tokens == 31
    torch.testing.assert_close(draft_slots(restored), draft_slots(cold), atol=1e-4, rtol=1e-3)
    one.finish(restored, cold)
    assert_same(restored, rig(folder=folder).generate(cold.request.prompt, 6, sampling=GREEDY))


def test_a_model_with_no_head_is_refused(rig):
    with pytest.raises(ModelError, match="cannot draft: its configuration names no MTP head"):
        rig("llama", draft_tokens=2)
