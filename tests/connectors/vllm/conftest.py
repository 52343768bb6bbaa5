import functools
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.connectors.hosts import once, start_host

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 32 << 20,
    "async_scheduling": False,
}


def transfer_config(address, role="kv_both", **settings):
    """With a deadline that a busy machine does not reach, and loads however slow they are there."""
    return {
        "kv_connector": "KvcairnConnector",
        "kv_connector_module_path": "kvcairn_connectors.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"address": str(address), "timeout": 30, "always_load": True} | settings,
    }


def labelled(node, **more):
    """What the label gives a pod."""
    return {"KVCAIRN_CACHE": str(node.address), "KVCAIRN_VLLM": "1", **more}


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    with start_host("vllm", tmp_path_factory.mktemp("logs")) as host:
        yield host


@pytest.fixture(scope="session")
def model(host, tmp_path_factory):
    @functools.cache
    def save(kind, **options):
        if kind == SMOL:
            return SMOL
        folder = str(tmp_path_factory.mktemp(kind))
        once(host, "save_model", kind, folder, **options)
        return folder

    return save


@functools.cache
def downloaded_commit(name):
    """A mirror of the hub may tell vLLM of a commit for `main` whose weights it does not serve."""
    return Path(snapshot_download(name, allow_patterns=["*config.json", "*.safetensors"])).name


@pytest.fixture
def engine(host, stack):
    def start(model, transfer, host=host, **options):
        options = OPTIONS | {"disable_log_stats": False} | options
        if model == SMOL:
            options |= {"skip_tokenizer_init": True, "revision": downloaded_commit(SMOL)}
        process = host("engine", model, kv_transfer_config=transfer, **options)
        stack.callback(process.close)
        process.answer()
        return process

    return start


@pytest.fixture
def node(local_node):
    """At the end it must hold no lease and no open write."""
    return local_node(512 << 20)
