import contextlib
import os

import pytest

import kvcairn
from benchmarks.rig import NotInstalled
from kvcairn.util.address import Address
from kvcairn_cli.common.imports import without_collections
from kvcairn_cli.common.processes import start_node
from kvcairn_node.config import Config
from kvcairn_node.node import Node

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["DO_NOT_TRACK"] = "1"
os.environ["NO_PROXY"] = ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"]))
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or numpy's other threads spin as each process starts.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of processes would each compile the same files.
pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.clusters"]


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="leave out the tests that are marked `long`")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--short"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with without_collections():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """On a GPU host, a test that needs Redis or certificates is skipped without them. Elsewhere it fails."""
    try:
        return (yield)
    except NotInstalled as error:
        if os.environ.get("KVCAIRN_TEST_GPU"):
            pytest.skip(str(error))
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from pytest_runtest_setup())


@pytest.fixture
def stack():
    with contextlib.ExitStack() as parts:
        yield parts


@pytest.fixture
def connect(stack):
    """With a deadline that a busy test machine does not reach."""
    return lambda node, **options: stack.enter_context(
        kvcairn.connect(str(node.address), **{"timeout": 30} | options)
    )


@pytest.fixture
def node_process(stack):
    def start(*flags, **options):
        node = stack.enter_context(start_node("--host-memory", "16Mi", *flags, **options))
        node.wait_until_listening()
        return node

    return start


@pytest.fixture
def disk_flags(tmp_path):
    return ("--disk", tmp_path / "disk", "--disk-size", "32Mi")


@pytest.fixture
def local_node(stack):
    """A node in this process, for tests that reach inside it. It must end consistent, with nothing held."""
    from tests.support import check_invariants, wait_for

    def check_at_rest(node):
        def at_rest():
            with node.storage.locked() as index:
                check_invariants(index)
                residency = index.residency
                return not (index.leases or residency.held or residency.attached or residency.incoming)

        wait_for(at_rest)

    def start(host_bytes=16 << 20, listen=None, **settings):
        anywhere = Address("127.0.0.1", 0)
        node = stack.enter_context(Node(Config(listen or anywhere, anywhere, host_bytes, **settings)).start())
        node.url = f"http://{node.http_address}"
        stack.callback(check_at_rest, node)
        return node

    return start


@pytest.fixture
def node(local_node):
    return local_node()


@pytest.fixture(params=["shm", "tcp"])
def cache(request, node, connect):
    return connect(node, shared_memory=request.param == "shm")
