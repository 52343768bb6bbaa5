import json
import subprocess
import sys

import pytest

import kvcairn
from benchmarks.rig import Redis, certificates, free_port
from kvcairn_cli.common.processes import start_node
from tests.support import metric, wait_for

ADMIN, A, B = "admin-credential-000", "credential-of-a-00001", "credential-of-b-00002"


def tenants_file(a=(A,), a_quota=None, admin=(ADMIN,)):
    quota = f'quota = "{a_quota}"\n' if a_quota else ""
    return (
        f"[admin]\ncredentials = {list(admin)}\n"
        f"[tenants.a]\ncredentials = {list(a)}\n{quota}"
        f"[tenants.b]\ncredentials = {[B]}\n"
    )


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def cli(*arguments, fails=False, env=None):
    command = [sys.executable, "-m", "kvcairn_cli", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)
    assert result.returncode == int(fails), result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return (
        json.loads(result.stdout)
        if "--json" in arguments and result.stdout
        else result.stdout + result.stderr
    )


class Nodes(list):
    """Node processes that are one another's peers."""

    def __init__(self, stack, count, flags, disks):
        self._stack, self._flags, self._disks = stack, flags, disks
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(count)]
        self.address = ",".join(self.addresses)
        super().__init__(map(self._start, range(count)))
        for node in self:
            node.wait_until_listening()

    def _start(self, number, *flags):
        disk = ("--disk", self._disks / f"disk{number}", "--disk-size", "32Mi") if self._disks else ()
        flags = ("--host-memory", "32Mi", "--peers", self.address, *disk, *self._flags, *flags)
        return self._stack.enter_context(start_node(*flags, listen=self.addresses[number]))

    def restart(self, number, *flags):
        self[number].kill()
        self[number] = self._start(number, *flags)
        self[number].wait_until_listening()

    def alive(self):
        return [node for node in self if node.process.poll() is None]

    def total(self, name, **labels):
        return sum(metric(node, name, **labels) for node in self.alive())

    def settle(self):
        """Wait until Redis lists, and has been given, all that it should."""
        wait_for(
            lambda: all(
                metric(n, "directory_listed") and not metric(n, "redis_queue_sequences") for n in self.alive()
            )
        )

    def holder(self, cache, space, run):
        with cache.match(space, run.tokens) as hit:
            return self.addresses.index(hit.ticket.node)


@pytest.fixture
def nodes(stack, tmp_path):
    return lambda count, *flags, disks=False: Nodes(stack, count, flags, tmp_path if disks else None)


@pytest.fixture
def redis(stack, tmp_path):
    return stack.enter_context(Redis(tmp_path / "redis"))


@pytest.fixture
def quick_maintenance(monkeypatch):
    """For nodes in this process."""
    monkeypatch.setattr("kvcairn_node.maintenance.REFRESH_SECONDS", 0.05)
    monkeypatch.setattr("kvcairn_node.maintenance.TICK_SECONDS", 0.05)


def settle(node):
    """`Nodes.settle`, for a node in this process."""

    def is_settled():
        with node.storage.locked() as index:
            return (
                node.services.shared_tier and node.services.redis.directory.listed and not len(index.outbox)
            )

    wait_for(is_settled)


@pytest.fixture
def client(stack):
    return lambda address, **options: stack.enter_context(
        kvcairn.connect(address, **{"timeout": 30} | options)
    )


@pytest.fixture
def tls(tmp_path):
    return certificates.issue(tmp_path / "tls")


@pytest.fixture
def tenants(tmp_path):
    (tmp_path / "tenants.toml").write_text(tenants_file())
    (tmp_path / "admin").write_text(ADMIN + "\n")
    return tmp_path / "tenants.toml"
