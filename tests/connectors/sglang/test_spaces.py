"""Whatever changes the bytes misses."""

import json
import shutil

import pytest

from tests.connectors.hosts import once
from tests.connectors.marks import long
from tests.connectors.sglang.conftest import BUFFER, HYBRID, LLAMA, labelled, name_of, prompt_of, status
from tests.support import wait_for

pytestmark = pytest.mark.xdist_group("sglang")

PROMPT = prompt_of(340)
ROPE = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}})
LORA = {"enable_lora": True, "lora_backend": "torch_native"}
TARGETS = ("q_proj", "v_proj")  # SGLang passes over an adapter for v_proj alone.


def stores_and_restores(server, **request):
    assert server.generate(PROMPT, **request).cached == 0
    own = server.generate(PROMPT, **request)
    server.forget()
    assert server.generate(PROMPT, **request) == own and own.cached == 320
    server.forget()
    return own


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (LLAMA, {"seed": 1}),
        (LLAMA, {"dtype": "bfloat16"}),
        long(LLAMA, {"json_model_override_args": ROPE}),
        long(LLAMA, {"tp_size": 2}),
        long(LLAMA, {"hicache_mem_layout": "page_head"}),
        long(LLAMA, {"kv_cache_dtype": "fp8_e5m2"}),
        long(LLAMA, {"variables": {"SGLANG_SKIP_SOFTMAX_PREFILL_THRESHOLD_SCALE_FACTOR": "100"}}),
        long(HYBRID, {"mamba_ssm_dtype": "bfloat16"}),
    ],
    ids=name_of,
)
def test_an_engine_that_differs_misses_and_has_a_space_of_its_own(kind, change, model, node, launch):
    change = dict(change)
    others = model(kind, change.pop("seed")) if "seed" in change else model(kind)
    servers = (
        launch(model(kind), labelled(node), **BUFFER),
        launch(others, labelled(node) | change.pop("variables", {}), **BUFFER, **change),
    )
    for each in servers:
        stores_and_restores(each.wait_until_it_serves())


@pytest.mark.long
def test_weights_are_known_by_their_content_and_not_by_their_path(model, node, server, tmp_path):
    flags = model(LLAMA) | {"model-path": str(folder := tmp_path / "weights")}
    shutil.copytree(model(LLAMA)["model-path"], folder)
    own = stores_and_restores(server(flags, labelled(node), **BUFFER))
    assert server(model(LLAMA), labelled(node), **BUFFER, served_model_name="a-b").generate(PROMPT) == own
    shutil.copytree(model(LLAMA, 1)["model-path"], folder, dirs_exist_ok=True)
    assert server(flags, labelled(node), **BUFFER).generate(PROMPT).cached == 0


def test_salts_and_keys_are_kept_apart_and_updated_weights_get_no_stale_hit(model, node, server):
    one = server(model(LLAMA), labelled(node), **BUFFER)
    for request in ({"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {}):
        before = stores_and_restores(one, **request)
    saves = one.counted("saves")
    answer = one.post("/update_weights_from_disk", model_path=model(LLAMA, 1)["model-path"])
    assert json.loads(answer)["success"]
    after = one.generate(PROMPT)
    assert after.cached == 0 and after.tokens != before.tokens
    one.generate(prompt_of(340, seed=1))
    one.forget()
    assert one.counted("saves") == saves and one.counted("gated_requests", gate="weights_updated") >= 2
    wait_for(lambda: "weights_updated" in status(node))


def test_an_adapter_is_known_by_its_content(host, model, node, server, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    once(host, "save_adapter", str(here), 1, TARGETS)
    shutil.copytree(here, there)
    one = server(model(LLAMA), labelled(node), **BUFFER, **LORA, lora_paths=f"style={here}")
    # Anyone who has the adapter's files can work out its name, and give that as a key with no adapter.
    stores_and_restores(one, extra_key=once(host, "name_adapter", "style", str(here)))
    plain, styled = stores_and_restores(one), stores_and_restores(one, lora_path="style")
    assert plain.logprobs != pytest.approx(styled.logprobs, abs=0.01)

    # SGLang gives this one the same id, for its name and its path.
    once(host, "save_adapter", str(here), 2, TARGETS)
    other = server(model(LLAMA), labelled(node), **BUFFER, **LORA, lora_paths=f"style={here}")
    assert other.generate(PROMPT) == plain
    assert stores_and_restores(other, lora_path="style").logprobs != pytest.approx(styled.logprobs, abs=0.01)

    # And this one a random id.
    other.post("/unload_lora_adapter", lora_name="style")
    assert json.loads(other.post("/load_lora_adapter", lora_name="style", lora_path=str(there)))["success"]
    assert other.generate(PROMPT, lora_path="style") == styled
