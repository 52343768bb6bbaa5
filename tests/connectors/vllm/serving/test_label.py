"""With the label, vLLM's plug-in adds the connector or stands back. Either way the engine serves."""

import contextlib
import json

import pytest

from tests.connectors.hosts import once
from tests.connectors.vllm.conftest import labelled, transfer_config
from tests.connectors.vllm.turns import first_turn, resumes_at
from tests.support import wait_for
from tests.support.clusters import cli

OURS, THEIRS = "KvcairnConnector", "ExampleConnector"
EXAMPLE = {"kv_connector": THEIRS, "kv_role": "kv_both"}
MULTI = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF"


def status(node):
    return " ".join(cli("status", "--cache", node.address).split())


def test_the_label_alone_makes_replicas_resume_one_another(model, engine, node):
    one, other = (engine(model("qwen3_5_text"), None, variables=labelled(node)) for _ in range(2))
    lengths = iter(range(100, 1000))
    # On a busy machine a lookup may miss the default deadline.
    wait_for(lambda: resumes_at(other, first_turn(one, length := next(lengths))) == length)
    unlabelled = engine(model("qwen3_5_text"), None, variables={"KVCAIRN_CACHE": str(node.address)})
    assert resumes_at(unlabelled, first_turn(one, 50)) == 0


def test_under_expandable_segments_it_serves_uncached_and_says_why(model, engine, node):
    variables = labelled(node, **{EXPANDABLE: "max_split_size_mb:64,expandable_segments:True"})
    one = engine(model("llama"), None, variables=variables, enable_prefix_caching=False)
    assert resumes_at(one, first_turn(one, 100)) == 0
    wait_for(lambda: "refused: KV connector KvcairnConnector is incompatible with" in status(node))


def several(*connectors):
    return MULTI | {"kv_connector_extra_config": {"connectors": list(connectors)}}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [OURS]),
        (["--kv-transfer-config", json.dumps(EXAMPLE | {"engine_id": "a"})], [THEIRS, OURS]),
        (
            ["--kv-transfer-config.kv_connector", THEIRS, "--kv-transfer-config.kv_role=kv_both"],
            [THEIRS, OURS],
        ),
        (["--kv-transfer-config", json.dumps(several(EXAMPLE, EXAMPLE))], [THEIRS, THEIRS, OURS]),
        (["--kv-transfer-config", json.dumps(several(transfer_config("a:1"), EXAMPLE))], [OURS, THEIRS]),
        (["--kv-offloading-size", 1], ["OffloadingConnector", OURS]),
    ],
    ids=["none", "one", "field by field", "several", "ours already", "offloading"],
)
def test_other_connectors_stay_and_a_failed_load_is_recomputed(flags, expected, host, model, node):
    flags = ["--model", model("llama"), *flags]
    assert once(host, "connectors", *flags, variables=labelled(node)) == (expected, "recompute")


@pytest.mark.parametrize(("value", "expected"), [("True", [OURS]), ("0", [])])
def test_the_switch_is_read_as_vllm_reads_its_own(value, expected, host, model, node):
    variables = labelled(node, KVCAIRN_VLLM=value)
    assert once(host, "connectors", "--model", model("llama"), variables=variables)[0] == expected


def as_release(version):
    return f"vllm.__version__ = {version!r}"


@pytest.mark.parametrize(
    ("words", "kind", "flags", "before"),
    [
        ("vllm_version: vLLM 0.11.0rc1 is older", "llama", [], as_release("0.11.0rc1")),
        (
            "vllm_version: kvcairn cannot start",
            "llama",
            [],
            "import sys; sys.modules['kvcairn_connectors.vllm.internals'] = None",
        ),
        (
            "BlockPool.touch: upgrade kvcairn",
            "llama",
            [],
            as_release("0.99.0") + "; import vllm.v1.core.block_pool as pool; del pool.BlockPool.touch",
        ),
        (
            "not_causal",
            {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]},
            [],
            "",
        ),
        ("not_causal", "llama", ["--convert", "embed", "--runner", "pooling"], ""),
        ("scheduler", "llama", ["--scheduler-cls", "vllm.v1.core.sched.scheduler.Scheduler"], ""),
        (
            "executor",
            "llama",
            ["--distributed-executor-backend", "external_launcher"],
            "import os; os.environ['RANK'] = '0'",
        ),
        (
            "replayed_state",
            {"model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"]},
            ["--use-replayssm"],
            "",
        ),
        (
            "because of --prefix-match-unit",
            "llama",
            ["--prefix-match-unit", 16, "--no-enable-prefix-caching"],
            "",
        ),
        ("settings: give the cache's", "llama", [], "import os; del os.environ['KVCAIRN_CACHE']"),
    ],
)
def test_it_stands_back_with_the_reason(words, kind, flags, before, host, model, node, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(kind))
    flags = ["--model", tmp_path if isinstance(kind, dict) else model(kind), "--skip-tokenizer-init", *flags]
    with contextlib.closing(host("connectors", *flags, before=before, variables=labelled(node))) as process:
        assert process.answer() == ([], None)
        assert words in process.log
        wait_for(lambda: words in status(node) or "settings" in words)


@pytest.mark.parametrize("by_label", [True, False], ids=["label", "flag"])
def test_the_engine_accepts_no_more_than_it_was_told_to(by_label, host, engine, node, tmp_path):
    once(host, "save_vision_model", str(tmp_path))
    transfer, variables = (None, labelled(node)) if by_label else (transfer_config(node.address), {})
    for embeddings in (False, True):
        one = engine(str(tmp_path), transfer, variables=variables, enable_mm_embeds=embeddings)
        assert one.accepts() == (embeddings, False) and "at the level exact" in one.log


def test_it_stands_back_from_a_connector_that_only_one_rank_answers(host, model, node):
    theirs = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    flags = "--model", model("llama"), "--kv-transfer-config", json.dumps(theirs), "-tp"
    assert [len(once(host, "connectors", *flags, n, variables=labelled(node))[0]) for n in (1, 2)] == [2, 1]


def test_a_sleep_keeps_the_space_only_if_it_keeps_the_weights_and_spares_the_connector(model, engine, node):
    def start():
        return engine(model("llama"), transfer_config(node.address), enable_prefix_caching=False)

    tokens = first_turn(one := start(), 100)
    one.sleep_and_wake(1, reset_connector=False)
    assert resumes_at(one, tokens) == 100
    one.sleep_and_wake(2, reset_connector=False)
    assert resumes_at(one, tokens) == 0
    wait_for(lambda: "private: reset: it shares nothing with other engines" in status(node))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [('{"timeout": "5", "metrics": "false"}', [OURS]), ('{"timeout": "soon"}', []), ("[", [])],
    ids=["good", "bad value", "not JSON"],
)
def test_settings_from_annotations_are_checked(settings, expected, host, model, node):
    variables = labelled(node, KVCAIRN_VLLM_SETTINGS=settings)
    assert once(host, "connectors", "--model", model("llama"), variables=variables)[0] == expected
