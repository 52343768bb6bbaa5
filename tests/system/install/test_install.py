"""The committed tree, installed outside the checkout as its README says, from a wheel and from git."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from benchmarks.rig import free_port
from kvcairn_cli.demo.command import SEEDED, SMOL
from tests.cli.test_demo import check_results

CHECKOUT = Path(__file__).parents[3]
# Older pip wants a host in a named requirement's URL.
GIT = CHECKOUT.as_uri().replace("file://", "git+file://localhost")
SETTINGS = {
    "PIP_CONSTRAINT": str(CHECKOUT / "requirements-dev.txt"),
    "PIP_COMPILE": "0",
    "OMP_NUM_THREADS": "1",
}

pytestmark = pytest.mark.timeout(1800)


def shell(script, folder, **variables):
    """What it printed. Whatever it has left running is ended."""
    out, errors = folder.parent / "out", folder.parent / "errors"
    environment = os.environ | SETTINGS | variables
    with out.open("w") as stdout, errors.open("w") as stderr:
        process = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=folder,
            env=environment,
            stdout=stdout,
            stderr=stderr,
            process_group=0,
        )
    try:
        assert process.wait() == 0, out.read_text() + errors.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return out.read_text()


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", CHECKOUT, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


def commands_under(heading, clone):
    return re.search(rf"(?ms)^{heading}$.*?^```sh\n(.*?)^```", (clone / "README.md").read_text())[1]


def test_a_wheel_git_and_the_readme_s_commands_install_the_same_and_it_serves(clone, tmp_path):
    """In one environment, since installing torch takes the longest."""
    (elsewhere := tmp_path / "elsewhere").mkdir()

    def run(script):
        return shell(f". {clone}/.venv-run/bin/activate; {script}", elsewhere)

    def installed():
        (packages,) = clone.glob(".venv-run/lib/*/site-packages")
        files = [f for f in packages.glob("kvcairn*/**/*.*") if not re.search(r"dist-info|pycache", str(f))]
        return {file: file.suffix == ".so" or file.read_bytes() for file in files}

    # The wheel is built from the source archive, which shows that one to be whole too.
    shell(f"{sys.executable} -m build --outdir ../dist && python3 -m venv .venv-run", clone)
    (wheel,) = (tmp_path / "dist").glob("*-cp311-abi3-*.whl")
    run(f"pip install {wheel}")
    assert "No module named 'torch'" in run("! python -c 'import torch' 2>&1")
    assert "--host-memory" in run("kvcairn node --help")
    assert "engine extra" in run("! kvcairn demo 2>&1")
    from_the_wheel = installed()

    run(f"pip uninstall --yes kvcairn; pip install 'kvcairn[engine] @ {GIT}'")
    assert installed() == from_the_wheel
    check_results(run(f"kvcairn demo --model {SEEDED} --turns 2 --json"), [SEEDED], 2)

    run("pip uninstall --yes kvcairn")
    ports = {usual: str(free_port()) for usual in ("7480", "7481", "8000")}
    script = re.sub(
        "|".join(ports), lambda port: ports[port[0]], commands_under("## Run it on one machine", clone)
    )
    printed = shell(script, clone)
    first, second = (json.loads(line)["usage"] for line in printed.splitlines() if line.startswith("{"))
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in (first, second)]
    assert cached == [0, first["prompt_tokens"]]
    assert re.search(rf"127.0.0.1:{ports['7480']} +serving", printed)
    assert installed() == from_the_wheel


def test_the_readme_s_first_command_plays_the_demo(clone):
    """Its environment borrows this one's libraries, which the same rule of the Makefile has installed."""
    demo, tests = commands_under("# kvcairn", clone).splitlines()
    assert tests.split()[:2] == ["make", "test"]  # CI runs that one itself.
    shell(f"{sys.executable} -m venv .venv", clone)
    (packages,) = clone.glob(".venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    # Under `make test-install`, it would get that run's own ARGS, and name its directory last.
    printed = shell(demo, clone, ARGS="--turns 2 --json", MAKEFLAGS="", MAKELEVEL="0")
    check_results(printed.splitlines()[-1], [SMOL, SEEDED], 2)
