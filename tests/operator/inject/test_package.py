"""With our package, an engine's Python finds all that it found before, and in the same order."""

import json
import sys

import pytest

from kvcairn_operator.inject import package
from tests.operator.conftest import IMAGES
from tests.operator.fakes.kubelet import Image, Kubelet
from tests.operator.inject.test_inject import inject, pod_with

REPORT = """
import json, os, sys
try:
    import in_the_package
    found = in_the_package.WHOSE
except ImportError:
    found = None
print(json.dumps([sys.path, found, os.environ.get("VLLM_PLUGINS"), getattr(sys, "customized", 0)]))
"""
PYTHON = [sys.executable, "-c", REPORT]
CHILD = [sys.executable, "-c", f"import subprocess; subprocess.check_call({PYTHON!r})"]
CONFIG_MAPS = {"settings": {"PYTHONPATH": "/from/a/map"}, "other": {"A": "b"}}


@pytest.fixture
def start(tmp_path):
    """Runs a pod without the label and with it."""
    (tmp_path / "client").mkdir()
    (tmp_path / "client/in_the_package.py").write_text("WHOSE = 'ours'")

    def start(variables, change=lambda pod: pod, **container):
        pod = pod_with(**{"image": "own", "command": PYTHON} | container)
        pod["metadata"]["name"] = "engine-0"
        path = {"PATH": "/usr/bin:/bin"}
        images = {
            "own": Image(path | variables),
            IMAGES.client: Image(path, paths={"/opt/kvcairn-client": tmp_path / "client"}),
        }
        reports = []
        for each in (pod, change(inject(pod)[0])):
            kubelet = Kubelet(each, tmp_path, images, CONFIG_MAPS)
            kubelet.initialize()
            kubelet.initialize()  # As after a restart of the machine.
            done = kubelet.run(each["spec"]["containers"][0])
            reports.append([*json.loads(done.stdout), done.stderr])
        return reports

    return start


def reference(name):
    source = {"configMapKeyRef": {"name": name, "key": "PYTHONPATH", "optional": True}}
    return {"env": [{"name": "PYTHONPATH", "valueFrom": source}]}


@pytest.mark.parametrize(
    ("images", "container"),
    [
        (None, {}),
        ("", {}),
        ("/app:/a b/ü'$x", {}),
        ("/app:relative:", {}),
        ("/app", {"command": CHILD}),
        ("/app", {"env": [{"name": "PYTHONPATH", "value": "/pod"}]}),
        ("/app", {"env": [{"name": "PYTHONPATH"}]}),
        ("/app", {"envFrom": [{"configMapRef": {"name": "settings"}}]}),
        ("/app", {"envFrom": [{"configMapRef": {"name": "other"}}]}),
        ("/app", reference("settings")),
        ("/app", reference("missing")),
        ("/app", {"command": ["sh", "-c", 'PYTHONPATH=/a:$PYTHONPATH:/z exec "$@"', "-", *PYTHON]}),
    ],
)
def test_the_path_is_what_it_was_with_our_package_last(start, images, container):
    before, after = start({} if images is None else {"PYTHONPATH": images}, **container)
    assert after[0][:-1] == before[0] and after[1:] == ["ours", *before[2:]]


@pytest.mark.parametrize("then", ["", "import missing"])
def test_the_images_own_copy_wins_and_its_sitecustomize_runs(start, tmp_path, then):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/in_the_package.py").write_text("WHOSE = 'theirs'")
    (tmp_path / "app/sitecustomize.py").write_text(
        f"import sys\nsys.customized = getattr(sys, 'customized', 0) + 1\n{then}"
    )
    before, after = start({"PYTHONPATH": str(tmp_path / "app")})
    assert after[1:4] == before[1:4] == ["theirs", None, 1]
    assert ("missing" in after[4]) == ("missing" in before[4]) == bool(then)


@pytest.mark.parametrize(
    ("allowed", "annotations", "after"),
    [
        ("a,b", {}, "a,b,kvcairn"),
        ("", {}, "kvcairn"),
        ("kvcairn,a", {}, "kvcairn,a"),
        ("a", {"kvcairn.io/vllm": "package"}, "a"),
    ],
)
def test_a_list_of_allowed_plug_ins_gets_ours_once(start, allowed, annotations, after):
    assert start({"VLLM_PLUGINS": allowed}, command=CHILD, annotations=annotations)[1][2] == after


@pytest.mark.parametrize(("value", "after"), [("Yes", "a,kvcairn"), ("off", "a")])
def test_a_pod_s_own_switch_decides_whether_our_plug_in_is_allowed(start, value, after):
    own = [{"name": "KVCAIRN_VLLM", "value": value}]
    assert start({"VLLM_PLUGINS": "a"}, command=CHILD, env=own)[1][2] == after


def test_with_the_engines_image_in_the_place_of_ours_the_pod_runs_as_without_the_label(start):
    def freed(pod):
        pod["spec"] |= package.without_our_image(pod)["spec"]
        assert package.without_our_image(pod) is None
        return pod

    before, after = start({"PYTHONPATH": "/app"}, freed)
    assert after[0][:-1] == before[0] and after[1:] == before[1:]


@pytest.mark.parametrize(("allowed", "after"), [("a", "a,kvcairn"), ("", "")])
def test_sglang_s_list_of_plug_ins_gets_ours_unless_it_is_empty_and_so_allows_all(start, allowed, after):
    command = [sys.executable, "-c", REPORT.replace("VLLM_PLUGINS", "SGLANG_PLUGINS")]
    assert start({"SGLANG_PLUGINS": allowed}, command=command)[1][2] == after
