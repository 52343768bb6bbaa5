"""Many clients cost a node no threads, and a limit of its host is named."""

import contextlib
import re
import threading
from pathlib import Path

import pytest

from benchmarks.rig import certificates
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError, frame
from kvcairn.protocol.dialer import Connection, Dialer, dialer_from
from kvcairn.util.address import parse_address
from kvcairn_node.index.quotas import shares
from kvcairn_node.server import admission, listener, session
from tests.support import ATTENTION, Run, http_get, metric, wait_for
from tests.support.clusters import A, B, cli, tenants_file


def dial(stack, node, dialer=None):
    connection = Connection.open(parse_address(str(node.address)), "127.0.0.1", dialer or Dialer(), 60)
    stack.enter_context(connection.socket)
    return connection


def test_connections_that_are_idle_take_no_thread_and_one_descriptor(node_process, stack):
    node = node_process()
    before = metric_of_process(node, "open_fds")
    connections = [dial(stack, node) for _ in range(800)]
    assert all(connection.ask(wire.Ping(), wire.Pong) for connection in connections)
    assert metric_of_process(node, "open_fds") < before + 820
    wait_for(lambda: len(list(Path(f"/proc/{node.process.pid}/task").iterdir())) < 30)


def test_a_crowd_that_asks_at_once_waits_its_turn_and_is_not_refused(local_node, stack, monkeypatch):
    monkeypatch.setattr(listener, "_FREE_THREADS", 4)
    monkeypatch.setattr(listener, "_STUCK_SECONDS", 5)
    monkeypatch.setattr(shares, "MAX_REQUESTS", 8)
    node = local_node()
    crowd = [dial(stack, node) for _ in range(200)]
    with node.storage.locked():
        for connection in crowd:
            connection.send(wire.Match(bytes(16), False))
        wait_for(lambda: node.storage.shares.requests.taken >= 4)
    assert all(connection.receive(wire.Found) for connection in crowd)


def test_one_tenant_s_crowd_does_not_keep_another_waiting_behind_it(local_node, stack, monkeypatch, tmp_path):
    monkeypatch.setattr(listener, "_FREE_THREADS", 2)
    monkeypatch.setattr(listener, "_STUCK_SECONDS", 5)
    (tmp_path / "tenants").write_text(tenants_file())
    node, served, go = local_node(tenants=tmp_path / "tenants"), [], threading.Event()
    crowd = [dial(stack, node, Dialer(credential=lambda own=own: own)) for own in [B] * 200 + [A]]

    def match(client, request):
        go.wait()
        served.append(client.identity.tenant)
        client.reply(wire.Found())

    monkeypatch.setitem(session._HANDLERS, wire.Match, match)
    for connection in crowd:
        connection.send(wire.Match(bytes(16), False))
    go.set()
    assert all(connection.receive(wire.Found) for connection in crowd) and served.index("a") < 100


def test_requests_that_wait_for_long_keep_no_other_from_a_thread(node, stack, connect):
    for _ in range(3 * listener._FREE_THREADS):
        dial(stack, node).write(memoryview((100).to_bytes(4, "little")))
    assert Run(40).store(connect(node), ATTENTION) == 40
    assert metric(node, "tenant_held", what="requests") >= 3 * listener._FREE_THREADS


def metric_of_process(node, name):
    return float(re.search(rf"^process_{name} (\S+)", http_get(f"{node.url}/metrics"), re.M)[1])


def test_a_node_with_many_clients_has_them_ping_less_often(node, stack, connect, monkeypatch):
    monkeypatch.setattr(admission, "PINGS_PER_SECOND", 2)
    for _ in range(20):
        dial(stack, node)
    connect(node)
    wait_for(
        lambda: [seen for seen in node.services.engines.connected() if seen.engine.next_ping_seconds >= 10]
    )


def test_requests_that_tls_has_read_ahead_are_answered(node_process, stack, tmp_path):
    tls = certificates.issue(tmp_path / "tls")
    client = dial(stack, node_process(*certificates.flags(tls)), dialer_from("", "", None, tls / "ca.pem"))
    client.write(memoryview(frame(wire.Ping()) * 3))
    assert all(client.receive(wire.Pong) for _ in range(3))


def test_a_node_that_is_short_of_descriptors_says_so_once_and_its_probes_answer(node_process, connect):
    node, run = node_process(launcher=["prlimit", "--nofile=64:64"]), Run(40)
    with contextlib.ExitStack() as held:
        with pytest.raises(ProtocolError, match=r"may have 64 open files \(ulimit -n\)"):
            for _ in range(64):
                dial(held, node)
        for _ in range(5):
            with pytest.raises(ProtocolError, match="open files"):
                dial(held, node)
        assert metric_of_process(node, "open_fds") < 56  # Some are left for its own work.
        assert http_get(f"{node.url}/healthz") == http_get(f"{node.url}/readyz") == "ok\n"
        assert (
            "lately refused clients" in (said := cli("doctor", "--cache", node.address)) and "ulimit" in said
        )
        assert metric(node, "refusals_total", limit="open_files") == 6
        assert sum("ulimit" in line for line in node.log) == 1
    wait_for(lambda: not metric(node, "tenant_held", what="connections"))
    assert run.store(connect(node), ATTENTION) == 40
