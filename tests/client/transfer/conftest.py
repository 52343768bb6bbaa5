import contextlib
import importlib.util
import os

import pytest

from kvcairn.transfer import pool
from kvcairn_kernels import cuda
from tests.client.transfer import fake

ON_A_GPU = bool(os.environ.get("KVCAIRN_TEST_GPU"))
only_on_the_test_device = pytest.mark.skipif(ON_A_GPU, reason="it reaches into the test device")
needs_nixl = pytest.mark.skipif(
    not any(map(importlib.util.find_spec, ("nixl_cu12", "nixl_cu13"))), reason="NIXL is not installed"
)

# NIXL must stay on loopback, and keep to itself.
os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo", NIXL_TELEMETRY_ENABLE="n")
# With the first two modules loaded, the libnl in NIXL's wheel crashes the process as it exits. The third
# would take the test device for a GPU.
os.environ["UCX_MODULES"] = "^ib,rdmacm" + ",cuda" * (not ON_A_GPU)


@pytest.fixture
def driver(monkeypatch):
    """The test device, here and in the processes that a test starts. None under `make test-gpu`."""
    if ON_A_GPU:
        yield None
        return
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake.build().parent), prepend=os.pathsep)
    with fake.load() as loaded:
        yield loaded


@pytest.fixture
def gpu(driver):
    """The last device, as no thread starts there."""
    return cuda.call("cuDeviceGetCount") - 1


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else None


@pytest.fixture
def step(monkeypatch):
    """Holds a rank's threads back, as an engine's step does by keeping the GIL."""

    @contextlib.contextmanager
    def held_back():
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(pool, "submit", lambda *call: calls.append(call))
            yield
        pool.submit(*calls[0])

    return held_back
