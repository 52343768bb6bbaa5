"""Each mistake gets one line that names its cause, and what was stored is still there afterwards."""

import os
import socket
import subprocess
import sys

import pytest

from tests.support import HYBRID, Run

NODE = ("node", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--host-memory", "1Mi")
# Root reads any directory, unless it gives up the right.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


def refusal(*arguments, launcher=()):
    command = [*launcher, sys.executable, "-m", "kvcairn_cli", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.fixture
def warm_disk(node_process, disk_flags, connect):
    node, run = node_process(*disk_flags), Run(1000)
    run.store(connect(node), HYBRID)
    node.stop()
    assert node.process.returncode == 0
    yield disk_flags
    assert run.resumes_at(connect(node_process(*disk_flags)), HYBRID) == 1000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--host-memory", "lots"), "--host-memory: 'lots' is not a size"),
        (("--host-memory", "-1Gi"), "--host-memory: '-1Gi' is not a size"),
        (("--host-memory", "8"), "'8' is 8 bytes"),
        (("--host-memory", "14Ti"), "--host-memory 14Ti is more than the"),
        (("--disk-size", "4,5Gi"), "--disk-size: '4,5Gi' is not a size"),
        (("--disk-size", "1Mi"), "would cut off pages"),
        (("--disk-size", "15Ti"), "no space for --disk-size 15Ti"),
        (("--listen", "a b"), "--listen: 'a b' is not an address"),
    ],
)
def test_a_bad_flag(warm_disk, flags, message):
    assert message in refusal(*NODE, *warm_disk, *flags)


def test_a_disk_that_fills_while_it_is_reserved(warm_disk):
    limited = ["prlimit", f"--fsize={40 << 20}"]
    assert "no space for --disk-size 64Mi" in refusal(
        *NODE, *warm_disk, "--disk-size", "64Mi", launcher=limited
    )


def test_an_unreadable_directory(warm_disk, tmp_path):
    (tmp_path / "disk").chmod(0)
    line = refusal(*NODE, *warm_disk, launcher=AS_A_USER)
    (tmp_path / "disk").chmod(0o700)
    assert line == f"kvcairn: cannot use the disk directory {tmp_path}/disk: Permission denied"


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_a_taken_port(warm_disk, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        line = refusal(*NODE, *warm_disk, flag, address)
    assert f"cannot listen on {address}: Address already in use" in line
    assert flag in line


def test_a_directory_that_another_node_uses(warm_disk, node_process):
    with node_process(*warm_disk):
        assert "another node is using it" in refusal(*NODE, *warm_disk)


def test_a_directory_of_a_newer_format_is_left_untouched(tmp_path):
    (tmp_path / "kvcairn-v2.headers").write_bytes(b"new")
    assert "holds format 2" in refusal(*NODE, "--disk", tmp_path, "--disk-size", "1Mi")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


def test_other_mistakes_about_the_disk(tmp_path):
    (tmp_path / "file").touch()
    assert "not a directory" in refusal(*NODE, "--disk", tmp_path / "file", "--disk-size", "1Mi")
    assert "go together" in refusal(*NODE, "--disk", tmp_path)


def test_an_engine_on_a_taken_port_or_without_a_model(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal("serve", tmp_path, "--port", taken.getsockname()[1])
    assert "has no config.json" in refusal("serve", tmp_path, "--port", 0, "--no-cache")
    assert "multiple of --page-tokens, 64, not 100" in refusal("serve", tmp_path, "--prefill-chunk-size", 100)
    assert "--role decode needs --cache" in refusal("serve", tmp_path, "--role", "decode")
    assert "is not an engine's URL" in refusal("route", "ftp://127.0.0.1")
