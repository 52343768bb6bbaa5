"""A command loads only what it needs."""

import subprocess
import sys

import pytest


def packages_of(*arguments, start="kvcairn"):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); "
        f"import kvcairn_cli.__main__ as m; m.{start}()"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    return set(printed.stdout.splitlines()[-1].split())


def test_no_command_of_kvcairn_loads_the_operator_or_torch_for_its_flags():
    loaded = packages_of("--help")
    assert "kvcairn_cli.servers.serve" in loaded
    assert not loaded & {"kvcairn_operator", "kopf", "kubernetes", "torch"}


@pytest.mark.parametrize("start", ["kvcairn", "kubectl_kvcairn"])
def test_status_loads_no_other_command(start):
    loaded = packages_of("status", "--help", start=start)
    assert "kvcairn_cli.admin.status" in loaded
    assert not loaded & {"kvcairn_node.node", "kvcairn_cli.bench", "redis", "kopf", "kubernetes"}
