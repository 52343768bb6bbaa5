"""Models that need a GPU to run. vLLM builds their caches as on an H100, and its own code writes them."""

import json
import os
import re
import subprocess
import zlib

import pytest

from tests.connectors import venvs

pytestmark = pytest.mark.xdist_group("caches")

PAGE = venvs.ROOT / "docs/reference/models.md"
HEAD = "| Level | Gate | Architectures |\n|---|---|---|\n"
UNBUILT = "not built"

ONE_LAYER = {"num_hidden_layers": 1}
FP8 = {"kv_cache_dtype": "fp8"}
TWO_RANKS, BLACKWELL = {"tensor_parallel_size": 2}, {"blackwell": True}
V4 = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "sliding_window": 20}
KDA = {
    "kda_layers": [1],
    "full_attn_layers": [2],
    "head_dim": 128,
    "num_heads": 4,
    "short_conv_kernel_size": 4,
}
KIMI = {"num_hidden_layers": 2, "linear_attn_config": KDA}
KIMI_K3 = KIMI | {"linear_attn_config": KDA | {"use_full_rank_gate": True}}
GEMMA = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
GEMMA |= {"num_key_value_heads": 1}
MINIMAX = {"num_hidden_layers": 1, "layer_types": ["minimax_m3_sparse"]}


@pytest.fixture(scope="module")
def h100(tmp_path_factory):
    """Calls a function of caches.py."""
    ours, theirs = os.pipe()
    with (
        subprocess.Popen(
            [venvs.program("vllm"), "-m", "tests.connectors.vllm.gpu_models.caches", str(theirs)],
            cwd=venvs.ROOT,
            env=venvs.environment(VLLM_CACHE_ROOT=str(tmp_path_factory.mktemp("vllm"))),
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
            text=True,
        ) as process,
        open(ours) as replies,
    ):
        os.close(theirs)

        def call(name, *arguments, **options):
            print(json.dumps([name, arguments, options]), file=process.stdin, flush=True)
            result, error = json.loads(replies.readline())
            assert not error, error
            return result

        try:
            yield call
        finally:
            process.kill()


def table_of(levels):
    rows = {}
    for architecture, level in sorted(levels.items(), key=lambda each: (each[1] is None, each[1] or "")):
        rows.setdefault(level, []).append(architecture)
    lines = []
    for level, architectures in rows.items():
        words = re.sub(r"(\w+) (\w+):(.*)", r"`\1` | `\2`:\3", level or f"{UNBUILT} |")
        lines.append(f"| {'`exact` |' if level == 'exact' else words} | {', '.join(architectures)} |\n")
    return HEAD + "".join(lines)


@pytest.mark.long
def test_the_table_of_levels_is_what_the_connector_does(h100):
    """With REWRITE=1, this writes it. The older release must agree with it on what both can build."""
    levels, page = h100("levels"), PAGE.read_text()
    written = re.search(f"{re.escape(HEAD)}(\\|.*\n)*", page)[0]
    if venvs.OLDER_VLLM:
        rows = re.findall(r"(?m)^\| `(\w+)` \|.*\| (.*) \|$", written)
        listed = {name: level for level, names in rows for name in names.split(", ")}
        both = {name: level.split()[0] for name, level in levels.items() if level and name in listed}
        assert len(both) > 100 and both.items() <= listed.items()
    elif os.environ.get("REWRITE"):
        PAGE.write_text(page.replace(written, table_of(levels)))
    else:
        assert written == table_of(levels)


# Each is cut within a block, and names the back end that vLLM must choose.
CACHES = [
    ("DeepseekV32ForCausalLM", "FLASH_ATTN_MLA_SPARSE", 67, ONE_LAYER, {"block_size": 128}),
    ("GlmMoeDsaForCausalLM", "FLASHMLA_SPARSE", 67, ONE_LAYER, FP8),
    ("DeepseekV32ForCausalLM", "FLASHINFER_MLA_SPARSE", 3, ONE_LAYER, FP8 | BLACKWELL),
    (
        "DeepseekV32ForCausalLM",
        "FLASH_ATTN_MLA_SPARSE_FA4",
        3,
        ONE_LAYER | {"num_attention_heads": 16},
        BLACKWELL,
    ),
    ("DeepseekV4ForCausalLM", "FLASHMLA_SPARSE_DSV4", 141, V4, {}),
    ("DeepseekV4ForCausalLM", "FLASHMLA_SPARSE_DSV4", 6, V4, TWO_RANKS),
    ("MiniMaxM3SparseForCausalLM", "MINIMAX_M3_SPARSE", 141, MINIMAX, TWO_RANKS),
    (
        "MiniMaxM3SparseForCausalLM",
        "MINIMAX_M3_SPARSE",
        141,
        MINIMAX,
        FP8 | {"attention_config": {"indexer_kv_dtype": "fp8"}},
    ),
    ("MiniMaxM3SparseForCausalLM", "MINIMAX_M3_SPARSE", 133, MINIMAX, BLACKWELL),
    ("KimiLinearForCausalLM", "GDN_ATTN", 141, KIMI, {}),
    ("KimiK3ForConditionalGeneration", "KIMI_K3_KDA", 141, {"text_config": KIMI_K3}, TWO_RANKS),
    ("Llama4ForCausalLM", "FLASH_ATTN", 70, ONE_LAYER | {"attention_chunk_size": 64}, {}),
    ("Gemma3ForConditionalGeneration", "TRITON_FLASH_ATTN", 70, {"text_config": GEMMA}, {}),
    ("Gemma3ForConditionalGeneration", "TRITON_FLASHINFER", 23, {"text_config": GEMMA}, BLACKWELL),
    ("Gemma4ForConditionalGeneration", "TRITON_FLASH_ATTN", 70, {"text_config": GEMMA}, {}),
]


@pytest.mark.parametrize(
    ("architecture", "backend", "length", "settings", "flags"),
    CACHES,
    ids=[f"{a[:12]}-{b}-{n}" for a, b, n, *_ in CACHES],
)
def test_a_load_leaves_every_byte_as_vllm_would_have(
    architecture, backend, length, settings, flags, h100, node
):
    assert backend in h100("backends", architecture, settings=settings, **flags)
    assert h100("level", architecture, settings=settings, **flags) == "exact"
    wrong = h100("round_trip", str(node.address), architecture, length, settings=settings, **flags)
    assert wrong == [0] * flags.get("tensor_parallel_size", 1)


@pytest.mark.parametrize(
    ("architecture", "settings"), [("DeepseekV32ForCausalLM", ONE_LAYER), ("DeepseekV4ForCausalLM", V4)]
)
def test_deepseek_s_blocks_go_wrong_if_they_are_taken_for_rows(architecture, settings, h100, node):
    assert h100("round_trip_as_rows", str(node.address), architecture, 6, settings=settings)[0] > 0


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("DeepseekV32ForCausalLM", ONE_LAYER),
        ("DeepseekV4ForCausalLM", V4),
        ("MiniMaxM3SparseForCausalLM", MINIMAX),
        ("KimiLinearForCausalLM", KIMI),
    ],
)
def test_they_pass_the_check_with_which_a_newer_release_starts(architecture, settings, h100, node):
    assert h100("check_at_start", str(node.address), architecture, settings=settings) is None


@pytest.mark.parametrize(
    "architecture", ["DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM", "MiniMaxM3SparseForCausalLM"]
)
def test_two_ranks_store_no_more_than_one(architecture, h100):
    assert h100("stored_layout", architecture, **TWO_RANKS) == h100("stored_layout", architecture)


def test_a_state_that_vllm_marks_as_replicated_has_one_shard(h100, node):
    (state, _), *_ = h100("stored_layout", "ZayaForCausalLM", **TWO_RANKS)
    assert state[:3] == ["state", 8, 1]
    assert h100("round_trip", str(node.address), "ZayaForCausalLM", 5, **TWO_RANKS) == [0, 0]


@pytest.mark.parametrize(
    ("architecture", "settings", "checksums"),
    [
        ("LlamaForCausalLM", {}, [3247638913, 1021621266]),
        ("Qwen3_5ForCausalLM", {}, [732286235, 3539879498]),
        (
            "GraniteMoeHybridForCausalLM",
            {"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2},
            [2242200377, 1314445093],
        ),
        ("Gemma3ForCausalLM", {}, [3086148523, 1353125531]),
        ("DeepseekV3ForCausalLM", {}, [3839889269, 1393724630]),
    ],
)
def test_what_goes_into_a_space_is_as_in_our_earlier_releases(architecture, settings, checksums, h100):
    """Or all that users have stored would miss."""
    layouts = [
        h100("stored_layout", architecture, settings=settings, **flags) for flags in ({}, FP8 | TWO_RANKS)
    ]
    assert [zlib.crc32(json.dumps(layout).encode()) for layout in layouts] == checksums, layouts


def test_what_is_not_known_is_gated(h100):
    padded = h100("level", "DeepseekV4ForCausalLM", block_size=512)
    assert padded.startswith("uncached cache_spec") and "--block-size 256" in padded
    assert h100("level", "DeepseekV4ForConditionalGeneration").startswith("uncached not_causal")
    assert h100("level", "DeepseekV4ForConditionalGeneration", language_model_only=True) == "exact"
    scaled = {"attention_backend": "TRITON_ATTN", "kv_cache_dtype": "int8_per_token_head"}
    assert h100("level", "LlamaForCausalLM", **scaled).startswith("blocks cache_layout")

    drafts = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
    assert h100("level", "Qwen3_5ForCausalLM", **drafts) == "exact"
    for kimi in ("KimiLinearForCausalLM", "KimiK3ForConditionalGeneration"):
        assert h100("level", kimi, **drafts).startswith("blocks speculative_decoding")


@pytest.mark.parametrize(
    ("change", "level"),
    [
        ("layer.__class__ = type('Attention', (type(layer),), {})", "uncached layer"),
        ("layer.attn_backend = type('FlashAttentionBackend', (layer.attn_backend,), {})", "uncached layer"),
        ("layer.attn_type = 'encoder_only'", "uncached not_causal"),
        # It calls itself FLASH_ATTN, and can shuffle its blocks.
        (
            "from vllm.v1.attention.backends import rocm_aiter_fa as rocm\n"
            "layer.attn_backend = rocm.AiterFlashAttentionBackend",
            "blocks cache_layout",
        ),
    ],
    ids=["layer", "backend", "mask", "rocm"],
)
def test_a_known_name_is_not_enough(change, level, h100):
    assert h100("level_after", change, "LlamaForCausalLM").startswith(level)
