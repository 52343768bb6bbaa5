"""With the label, SGLang's plug-in adds its flags or stands back. Either way the engine serves."""

import contextlib
import json
import re

import pytest

from tests.connectors.marks import long
from tests.connectors.sglang.conftest import (
    BUFFER,
    CACHE,
    HYBRID,
    LLAMA,
    as_arguments,
    labelled,
    name_of,
    prompt_of,
    status,
)
from tests.support import http_get, wait_for

pytestmark = pytest.mark.xdist_group("sglang")


def flags_of(server):
    return json.loads(http_get(f"{server.url}/server_info"))


@pytest.mark.long
def test_sglang_serve_with_the_label_alone_gets_a_buffer_that_fits(model, node, server):
    variables = labelled(node) | {"SHIM_FREE_HOST_BYTES": str(11 * 10**9)}
    one = server(model(LLAMA), variables, program=("tests.connectors.sglang.cpu.command", "serve"))
    flags = flags_of(one)
    assert (flags["hicache_host_memory_mode"], flags["page_size"]) == ("buffer_only", 64)
    assert flags["hicache_size"] == 1
    one.generate(prompt := prompt_of(340))
    one.forget()
    assert one.generate(prompt).cached == 320


@pytest.mark.long
def test_an_image_in_which_sglang_cannot_build_its_page_hash_serves(model, node, server):
    variables = labelled(node) | {"TORCH_EXTENSIONS_DIR": "/dev/null/read-only"}
    one = server(model(LLAMA), variables, program=("tests.connectors.sglang.cpu.command", "serve"), **BUFFER)
    assert len(one.generate(prompt_of(100)).tokens) == 8
    assert "level uncached. page_hash: " in one.process.log


@pytest.mark.long
def test_the_users_own_hicache_flags_stay(model, node, server):
    own = CACHE | {"page_size": 32, "hicache_storage_backend_extra_config": '{"prefetch_threshold": 32}'}
    one = server(model(LLAMA), labelled(node), **own)
    flags = flags_of(one)
    assert (flags["hicache_host_memory_mode"], flags["hicache_ratio"], flags["page_size"]) == ("cache", 2, 32)
    one.generate(prompt := prompt_of(100))
    one.forget()
    assert one.generate(prompt).cached == 96


@pytest.mark.parametrize(
    ("kind", "flags", "variables", "gate"),
    [
        (LLAMA, {"page_size": 1}, {}, "page_size"),
        long(LLAMA, {"disable_radix_cache": True}, {}, "prefix_cache"),
        long(LLAMA, CACHE | {"hicache_storage_backend": "file"}, {}, "another_cache"),
        long(LLAMA, CACHE | {"hicache_write_policy": "write_back"}, {}, "write_policy"),
        long(LLAMA, BUFFER | {"load_format": "dummy"}, {}, "weights"),
        long(LLAMA, {}, {"KVCAIRN_SGLANG_SETTINGS": '{"histories": "strict"}'}, "settings"),
        long(LLAMA, {}, {"SHIM_FREE_HOST_BYTES": str(4 << 30)}, "host_memory"),
        long(
            LLAMA,
            {"enable_weights_cpu_backup": True},
            {"SHIM_FREE_HOST_BYTES": str(11 * 10**9)},
            "host_memory",
        ),
        long(LLAMA, BUFFER, {"SHIM_IS_A_CPU": "1"}, "device"),
        long(
            HYBRID, {"mamba_radix_cache_strategy": "no_buffer", "disable_overlap_schedule": True}, {}, "flags"
        ),
    ],
    ids=name_of,
)
def test_an_engine_that_cannot_be_cached_serves_and_says_why(
    kind, flags, variables, gate, model, node, server, tmp_path
):
    variables = labelled(node) | {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path)} | variables
    one = server(model(kind), variables, **flags)
    assert len(one.generate(prompt_of(100)).tokens) == 8
    assert f"kvcairn falls back to the level uncached. {gate}: " in one.process.log
    wait_for(lambda: "uncached" in (text := status(node)) and f"{gate}: " in text)


@pytest.mark.parametrize(
    ("kind", "more", "cache_is_up"),
    [(LLAMA, [], True), long(HYBRID, [], True), long(HYBRID, ["--direct"], True), long(LLAMA, [], False)],
)
def test_the_self_check(kind, more, cache_is_up, host, model, node):
    cache = ["--cache", str(node.address) if cache_is_up else "127.0.0.1:1"]
    arguments = [*as_arguments(model(kind) | BUFFER), *cache, *more]
    with contextlib.closing(host("module", "kvcairn_connectors.sglang", *arguments)) as check:
        assert check.answer() == (0 if cache_is_up else 1), check.log[-3000:]
    expected = r"Passed: 512 tokens were restored.* by 0, " if cache_is_up else "FAILED: nothing was restored"
    assert re.search(expected, check.log)


@pytest.mark.parametrize(
    ("flags", "gate"),
    [
        (BUFFER | {"disaggregation_mode": "prefill"}, "page_size: .* both halves"),
        long(
            BUFFER | {"disaggregation_mode": "prefill", "page_size": 64, "enable_pd_role_switch": True},
            "decode",
        ),
    ],
    ids=name_of,
)
def test_no_flags_are_added_to_an_engine_that_they_would_stop(flags, gate, host, model, node):
    arguments = [*as_arguments(model(LLAMA) | flags), "--cache", str(node.address)]
    with contextlib.closing(host("module", "kvcairn_connectors.sglang", *arguments)) as check:
        assert check.answer() == 1 and re.search(f"not cached. {gate}", check.log), check.log[-3000:]
