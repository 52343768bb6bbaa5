"""Whatever changes the bytes must miss."""

import shutil
from pathlib import Path

from tests.connectors.hosts import once
from tests.connectors.vllm.conftest import transfer_config
from tests.connectors.vllm.turns import REPLY, cold, first_turn, is_same, prompt, resumes_at


def test_weights_are_known_by_their_content_and_an_update_reuses_nothing(model, engine, node, tmp_path):
    transfer, folder, others = transfer_config(node.address), tmp_path / "model", model("llama", seed=1)
    one = engine(model("llama"), transfer, enable_prefix_caching=False)
    tokens = first_turn(one, 100)
    copy = engine(str(shutil.copytree(model("llama"), folder)), transfer, enable_prefix_caching=False)
    assert resumes_at(copy, tokens) == 100
    assert resumes_at(copy, tokens, salt="another user") == 0
    assert resumes_at(engine(str(shutil.copytree(others, folder, dirs_exist_ok=True)), transfer), tokens) == 0

    # vLLM tells a connector nothing of this.
    before = cold(copy, tokens)
    copy.reload_weights(others)
    assert resumes_at(copy, tokens) == 0
    assert not is_same(cold(copy, tokens), before)
    later = first_turn(copy, 110)
    assert (resumes_at(one, later), resumes_at(copy, later)) == (0, 110)

    one.forget(reset_connector=True)
    assert resumes_at(one, tokens) == 0


def test_a_revision_names_the_weights_instead(model, engine, node):
    one, same, other = (engine(model("llama"), transfer_config(node.address, revision=r)) for r in "aab")
    tokens = first_turn(one, 100)
    assert (resumes_at(same, tokens), resumes_at(other, tokens)) == (100, 0)


def test_a_revision_names_dummy_weights_which_never_pass_for_the_real_ones(model, engine, node):
    transfer = transfer_config(node.address, revision="a")
    one, same = (engine(model("llama"), transfer, load_format="dummy") for _ in range(2))
    tokens = first_turn(one, 100)
    assert (resumes_at(same, tokens), resumes_at(engine(model("llama"), transfer), tokens)) == (100, 0)


def test_an_adapter_is_known_by_its_content(host, model, engine, node, tmp_path):
    first, renamed, second = (("support", n, str(tmp_path / str(n))) for n in (1, 2, 3))
    for (_, _, folder), seed in ((first, 0), (renamed, 0), (second, 1)):
        once(host, "save_adapter", folder, seed)
    options = {"enable_lora": True, "enable_prefix_caching": False}
    one, other = (engine(model("llama"), transfer_config(node.address), **options) for _ in range(2))
    tokens = first_turn(one, 100, lora=first)
    assert not is_same(cold(other, tokens, lora=renamed), cold(other, tokens))
    assert [resumes_at(other, tokens, lora=lora) for lora in (second, None, renamed)] == [0, 0, 100]

    # Its reply was computed with other weights, and must not pass for this adapter's.
    mixed = other.replace_adapter_while_generating(prompt(50), renamed, second[2])
    assert resumes_at(one, [*mixed, 9], lora=first) == 0
    assert resumes_at(other, tokens, lora=("support", 5, renamed[2])) == 0

    once(host, "save_adapter", first[2], 2)
    assert resumes_at(one, tokens, lora=("support", 4, first[2])) == 0
    assert one.counts()["gated_requests:adapter_changed"] == 2


def test_another_image_misses_from_that_image_on(host, engine, node, tmp_path):
    once(host, "save_vision_model", str(tmp_path))
    one, other = (
        engine(str(tmp_path), transfer_config(node.address), enable_prefix_caching=False) for _ in range(2)
    )
    tokens = [*prompt(70), 4, *prompt(60)]
    tokens += one.generate([tokens], REPLY, colour="red")[0]["tokens"]
    assert not is_same(cold(other, tokens, colour="red"), cold(other, tokens, colour="blue"))
    assert resumes_at(other, tokens, colour="blue") == 64
    assert resumes_at(other, tokens, colour="red") == 70 + 16 + 60 + REPLY - 1

    unhashed = engine(
        str(tmp_path), transfer_config(node.address), enable_prefix_caching=False, mm_processor_cache_gb=0
    )
    assert resumes_at(unhashed, tokens, colour="red") == 0
    assert unhashed.counts()["gated_requests:media_without_hash"] == 2


def test_two_images_with_one_uuid_share_nothing(host, engine, node, tmp_path):
    once(host, "save_vision_model", str(tmp_path))
    one, other, third = (engine(str(tmp_path), transfer_config(node.address)) for _ in range(3))
    named = {"multi_modal_uuids": {"image": "mine"}}
    # Given options, vLLM makes of the uuid what looks like a hash of the content.
    with_options = named | {"mm_processor_kwargs": {"do_center_crop": True}}
    tokens = [*prompt(70), 4, *prompt(60)]
    tokens += one.generate([tokens], REPLY, colour="red", extras=with_options)[0]["tokens"]
    assert (
        resumes_at(other, tokens, cold(other, tokens, colour="blue"), colour="blue", extras=with_options)
        == 64
    )
    assert resumes_at(third, tokens, colour="red", extras=with_options) == 70 + 16 + 60 + REPLY - 1

    # With no cache in its front end, an engine is given the second image, and computes from the first.
    confused = engine(str(tmp_path), transfer_config(node.address), mm_processor_cache_gb=0)
    confused.generate([[*prompt(9), 4]], 1, colour="red", extras=with_options)
    later = [*prompt(71), 4, *prompt(60)]
    (reply,) = confused.generate([later], REPLY, colour="green", extras=with_options)
    assert is_same(reply, cold(third, later, colour="red"))
    fresh = engine(str(tmp_path), transfer_config(node.address))
    reference = cold(fresh, later, colour="green")
    assert resumes_at(fresh, later, reference, colour="green", extras=with_options) == 0

    third.forget()
    assert third.generate([tokens], 1, colour="red", extras=named)[0]["cached"] == 0
    assert third.counts()["gated_requests:media_without_hash"] == 1


def test_weights_that_a_worker_extension_changes_share_nothing(model, engine, node):
    options = {
        "worker_extension_cls": "tests.connectors.vllm.cpu.engine.Training",
        "enable_prefix_caching": False,
    }
    one, other = (engine(model("llama"), transfer_config(node.address), **options) for _ in range(2))
    before = cold(one, tokens := first_turn(other, 100))
    one.call_workers("get_model_inspection")
    assert resumes_at(one, tokens) == 100
    one.call_workers("train")
    assert not is_same(cold(one, tokens), before)
    assert resumes_at(one, tokens) == 0
    assert resumes_at(other, first_turn(one, 110)) == 0
    assert resumes_at(engine(model("llama"), transfer_config(node.address)), tokens) == 0


def test_weights_that_are_rewritten_as_the_engine_starts_are_not_taken_for_its_own(
    model, engine, node, tmp_path
):
    folder = str(shutil.copytree(model("llama"), tmp_path / "model"))
    rewrite = f"""
import shutil, vllm.v1.worker.cpu_worker as cpu
warm_up, copy = cpu.CPUWorker.compile_or_warm_up_model, shutil.copytree
def rewrite(worker, warm_up=warm_up, copy=copy):
    copy({model("llama", seed=1)!r}, {folder!r}, dirs_exist_ok=True)
    return warm_up(worker)
cpu.CPUWorker.compile_or_warm_up_model = rewrite
"""
    one = engine(folder, transfer_config(node.address), before=rewrite)
    assert resumes_at(engine(folder, transfer_config(node.address)), first_turn(one, 100)) == 0
    assert "has changed since this engine began to load it" in one.log


def test_an_adapter_that_is_rewritten_around_its_load_is_not_taken_for_either(
    host, model, engine, node, tmp_path
):
    early, late, old, new = (("support", n, str(tmp_path / str(n))) for n in range(1, 5))
    for (_, _, folder), seed in ((early, 0), (late, 0), (old, 0), (new, 1)):
        once(host, "save_adapter", folder, seed)
    options = {"enable_lora": True, "enable_prefix_caching": False}
    one, other = (engine(model("llama"), transfer_config(node.address), **options) for _ in range(2))

    tokens = first_turn(other, 80, lora=old)
    Path(old[2], "adapter_config.json").chmod(0o600)
    assert resumes_at(other, tokens, lora=old) == 80

    one.add_adapter(early)
    shutil.copytree(new[2], early[2], dirs_exist_ok=True)
    tokens = first_turn(one, 100, lora=early)
    assert is_same(cold(one, tokens, lora=early), cold(other, tokens, lora=old))
    assert resumes_at(other, tokens, lora=new) == 0

    reply = one.rewrite_adapter_after_the_lookup(tokens := prompt(90), late, new[2])
    assert is_same(reply, cold(other, tokens, lora=new))
    assert resumes_at(other, tokens + reply["tokens"], lora=old) == 0


def test_a_request_s_extra_arguments_and_the_engine_s_unknown_settings_are_in_the_key(model, engine, node):
    transfer, options = transfer_config(node.address), {"enable_prefix_caching": False}
    one = engine(model("llama"), transfer, **options)
    tokens = first_turn(one, 100, extra_args={"mask": [1, 2]})
    extras = {"mask": [1, 3]}, None, {"mask": [1, 2], "kv_transfer_params": {"any": 1}}
    assert [resumes_at(one, tokens, extra_args=each) for each in extras] == [0, 0, 100]

    # With one more by default, nothing that a release has stored would be found.
    assert " ".join(sorted(one.space_settings())) == (
        "code_revision config disable_sliding_window dtype engine kv_cache_dtype layers load_format "
        "media_io_kwargs mm_processor_kwargs model_class_overrides model_impl quantization "
        "quantization_config video_pruning_method video_pruning_rate"
    )
    options |= {"ignore_patterns": ["*-00002.safetensors"], "additional_config": {"steer": 1}}
    other = engine(
        model("llama"),
        transfer,
        variables={"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"},
        **options,
    )
    assert other.space_settings().keys() - one.space_settings().keys() == {
        *("load_config.ignore_patterns", "additional_config", "VLLM_MOE_ROUTING_SIMULATION_STRATEGY")
    }
    assert resumes_at(other, first_turn(one, 110)) == 0
