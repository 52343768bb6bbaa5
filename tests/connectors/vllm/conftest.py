import contextlib
import functools
import itertools
import os
import signal
import subprocess
import tempfile
from multiprocessing.connection import Client
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.connectors import venvs
from tests.support import wait_for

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


class Process:
    """A child of the host. Calling a method of it calls the same there."""

    def __init__(self, socket, log, variables, first_call):
        self._connection, self._log = Client(socket), log
        self._connection.send((str(log), variables, first_call))
        self.pid = self._connection.recv()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def has_answered(self):
        return self._connection.poll()

    def answer(self):
        try:
            result, error = self._connection.recv()
        except EOFError:
            result, error = None, "the process has ended"
        assert not error, f"{error}\n{self.log[-6000:]}"
        return result

    def __getattr__(self, name):
        def call(*arguments, **options):
            self._connection.send((name, arguments, options))
            return self.answer()

        return call

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._connection.close()


def once(host, *call, **options):
    with contextlib.closing(host(*call, **options)) as process:
        return process.answer()


@contextlib.contextmanager
def start_host(logs, **variables):
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as short:
        socket = f"{short}/host"
        command = [venvs.program("vllm"), "-m", "tests.connectors.vllm.cpu.host", socket]
        environment = venvs.environment(VLLM_CACHE_ROOT=short, **variables)
        with subprocess.Popen(command, cwd=venvs.ROOT, env=environment) as process:
            try:
                wait_for(lambda: Path(socket).exists() or process.poll() is not None, 300)
                yield lambda kind, *arguments, variables=None, **options: Process(
                    socket, logs / f"{next(numbers)}.log", variables or {}, (kind, arguments, options)
                )
            finally:
                process.kill()


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    with start_host(tmp_path_factory.mktemp("logs")) as host:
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
