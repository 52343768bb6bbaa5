"""Each manifest goes through the webhook, its containers are run, and the operator looks at its pods."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import tomllib
import urllib.request
from collections import defaultdict
from pathlib import Path

import pytest

from benchmarks.rig import free_port
from kvcairn_node.server.state import node_state
from kvcairn_operator.decisions.members import Member, engines_of
from tests.connectors import venvs
from tests.connectors.manifests.workloads import CONFIG_MAPS, WORKLOADS, pods_of
from tests.connectors.marks import long
from tests.operator.conftest import IMAGES, api, client, write_kubeconfig  # noqa: F401
from tests.operator.controller.test_engine_pods import KEY, READY, operator  # noqa: F401
from tests.operator.fakes.kubelet import Image, Kubelet
from tests.operator.inject.test_inject import inject
from tests.support import http_get, wait_for

pytestmark = pytest.mark.xdist_group("manifests")

HERE = Path(__file__).parent
OURS = "KvcairnConnector"
# The connectors that each labelled pod ends with. If uncached, the leader's Event and a word of its message.
OUTCOMES = {
    "stack-minimal": ([OURS], None),
    "stack-lora-sidecar": ([OURS], None),
    "stack-expandable-segments": ([], ("CacheUnused", "expandable_segments")),
    "stack-mistyped-setting": ([], ("CacheUnused", "timeuot")),
    "stack-ray": ([OURS], None),
    "kserve-python-runtime": ([OURS], None),
    "kserve-serving-runtime": ([OURS], None),
    "kserve-eval": (["ExampleConnector", OURS], None),
    "kserve-data-parallel": ([OURS], None),
    "llm-d-prefill": (["NixlConnector", OURS], None),
    "llm-d-decode": (["NixlConnector", OURS], None),
    "llm-d-tiered": (["OffloadingConnector", OURS], None),
    "llm-d-wide": ([], ("CacheUnused", "expandable_segments")),
    "aibrix-old-vllm": ([], ("CacheUnused", "0.8.5")),
    "aibrix-runtime-sidecar": ([OURS], None),
    "aibrix-fleet": ([OURS], None),
    "aibrix-storm": ([], ("CacheNotConnected", "replaces PYTHONPATH")),
    "lws-ray": ([OURS], None),
    "lws-unlabelled-worker": ([OURS], ("CacheUnused", "rank")),
    "lws-other-architecture": ([], ("CacheSkipped", "amd64 and arm64")),
    "vllm": ([OURS], None),
    "vllm-routed": ([OURS], None),
    "vllm-group": ([OURS], None),
}
# These need Ray, NIXL, a GPU, four engines or an API of their own, so they stop at vLLM's configuration.
# The others go on to load the model and answer a request.
UNTIL_CONFIGURED = (
    *("stack-ray", "aibrix-fleet", "lws-ray", "llm-d-prefill", "llm-d-decode"),
    *("llm-d-tiered", "llm-d-wide", "kserve-python-runtime", "stack-mistyped-setting"),
)
ONE_OF_EACH = (
    *("stack-lora-sidecar", "stack-mistyped-setting", "kserve-eval", "llm-d-prefill", "llm-d-wide"),
    *("aibrix-old-vllm", "aibrix-storm", "lws-ray", "lws-unlabelled-worker", "vllm"),
)
SIDECARS = ("example/adapter-downloader", "example/queue-proxy", "example/agent", "example/runtime")


def _client_files(folder):
    """As in our image."""
    for part in ("kernels/kvcairn_kernels", "client/kvcairn", "connectors/kvcairn_connectors"):
        shutil.copytree(venvs.ROOT / part, folder / Path(part).name)
    project = tomllib.loads((venvs.ROOT / "pyproject.toml").read_text())["project"]
    (about := folder / f"kvcairn-{project['version']}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kvcairn\nVersion: {project['version']}\n")
    with open(about / "entry_points.txt", "w") as file:
        for group, points in project.get("entry-points", {}).items():
            print(f"[{group}]", *(f"{name} = {value}" for name, value in points.items()), sep="\n", file=file)


@pytest.fixture(scope="module")
def machine():
    """A folder with what the images hold, and the host's socket."""
    with tempfile.TemporaryDirectory() as name:
        folder, python = Path(name), venvs.program("vllm")
        _client_files(folder / "client")
        for part in ("bin", "app"):
            (folder / part).mkdir()
        shutil.copy(HERE / "model_server.py", folder / "app")
        for program in ("vllm", "python3", "ray"):
            (folder / "bin" / program).write_text(
                f'#!/bin/sh\nexec {python} {HERE}/program.py {program} "$@"'
            )
            (folder / "bin" / program).chmod(0o755)
        command = [python, "-m", "tests.connectors.manifests.host", folder / "host", folder / "model"]
        variables = venvs.environment(VLLM_CACHE_ROOT=name, HF_HUB_OFFLINE="1")
        with subprocess.Popen(command, cwd=venvs.ROOT, env=variables) as host:
            try:
                wait_for(lambda: (folder / "host").exists() or host.poll() is not None, 300)
                assert host.poll() is None
                yield folder
            finally:
                host.kill()


def images_on(machine, node, **variables):
    def image(*entry_point, libraries=(), **more):
        libraries = [*libraries, *[venvs.ROOT / ".venv-vllm/older"] * venvs.OLDER_VLLM]
        own = {"PATH": f"{machine}/bin:/usr/bin:/bin", "TEST_HOST": f"{machine}/host"}
        own |= {"PYTHONPATH": ":".join(map(str, libraries))} if libraries else {}
        paths = dict.fromkeys(["example/chat", "Qwen/Qwen3.5-0.8B", "Qwen/Qwen3.5-9B"], machine / "model")
        return Image(own | variables | more, list(entry_point), paths | {KEY.address: node.address})

    return defaultdict(lambda: image("vllm", "serve")) | {
        IMAGES.client: Image({"PATH": "/usr/bin:/bin"}, paths={"/opt/kvcairn-client": machine / "client"}),
        "example/model-server": image("python3", "-m", "model_server", libraries=[machine / "app"]),
        "example/vllm-openai:kvcache-v0.8.5-20250520": image(TEST_VLLM_VERSION="0.8.5"),
    }


class Engine:
    """The one container of a pod that is no sidecar."""

    def __init__(self, pod, folder, images, model):
        self._folder, kubelet = folder, Kubelet(pod, folder, images, CONFIG_MAPS)
        for volume in pod["spec"].get("volumes", []):
            if "persistentVolumeClaim" in volume:
                shutil.copytree(model, folder / volume["name"], dirs_exist_ok=True)
            elif "secret" in volume:  # As for a cache without TLS.
                (folder / volume["name"] / "credential").write_text("dummy-credential")
                (folder / volume["name"] / "ca.crt").touch()
        (container,) = (each for each in pod["spec"]["containers"] if each["image"] not in SIDECARS)
        assert "KVCAIRN" not in str([each for each in pod["spec"]["containers"] if each != container])
        kubelet.initialize()
        command, variables = kubelet.process(container)
        with open(folder / "log", "a") as log:
            self._process = subprocess.Popen(
                command, env=variables, cwd=folder, stdout=log, stderr=log, start_new_session=True
            )

    def check_running(self):
        assert self._process.poll() is None, f"it has stopped: {(self._folder / 'log').read_text()[-6000:]}"

    def connectors(self):
        report = self._folder / "report.json"
        wait_for(lambda: self.check_running() or report.exists(), 120)
        return json.loads(report.read_text())

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def is_labelled(pod):
    return "kvcairn.io/cache" in pod["metadata"]["labels"]


def ask(port, engines):
    def is_up():
        for engine in engines:
            engine.check_running()
        with contextlib.suppress(OSError):
            return http_get(f"http://127.0.0.1:{port}/health") is not None

    wait_for(is_up, 300)
    body = json.dumps({"prompt": list(range(5, 205)), "max_tokens": 4, "temperature": 0}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body, headers)
    with urllib.request.urlopen(request, timeout=120) as answer:
        assert json.load(answer)["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("name", [name if name in ONE_OF_EACH else long(name) for name in sorted(WORKLOADS)])
def test_it_ends_cached_or_with_an_event_that_says_why_not(name, machine, node, operator, stack, tmp_path):  # noqa: F811
    connectors, event = OUTCOMES[name]
    pods = [inject(pod)[0] if is_labelled(pod) else pod for pod in pods_of(name)]
    options = {"TEST_OPTIONS": f"--master-port={free_port()} --data-parallel-rpc-port={free_port()}"}
    options |= {"TEST_PORT": str(port := free_port())} if name not in UNTIL_CONFIGURED else {}
    images, engines = images_on(machine, node, **options), []
    for pod in pods:
        operator.api.put("pods", pod | {"status": READY})
        engines.append(Engine(pod, tmp_path / pod["metadata"]["name"], images, machine / "model"))
        stack.callback(engines[-1].close)
    assert [engine.connectors() for engine in engines] == [connectors * is_labelled(pod) for pod in pods]

    def events():
        operator.reconciler.engines[KEY] = engines_of([Member({}, state=node_state(node.services))])
        found = operator.look(0, 3600 if event and event[0] == "CacheNotConnected" else 0)
        return [(reason, message) for pod, reason, message in found if pod == pods[0]["metadata"]["name"]]

    if name not in UNTIL_CONFIGURED:
        ask(port, engines)
        if not event:
            wait_for(lambda: (state := node_state(node.services)).pages and state.engines)
    if event:
        wait_for(events)
        ((reason, message),) = events()
        assert reason == event[0] and event[1] in message
    else:
        assert events() == []
    for engine in engines:
        engine.check_running()
