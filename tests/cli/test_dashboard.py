import contextlib
import functools
import socket
import time

import pytest
from prometheus_client import generate_latest

from kvcairn.util.address import Address
from kvcairn_cli.dashboard import command
from kvcairn_cli.dashboard.panels import parse, point
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.server.listener import Listener, at_most


def reading(asked, host=0, disk=0, seconds=()):
    metrics = NodeMetrics()
    metrics.asked_tokens.labels("a").inc(asked)
    metrics.hit_tokens.labels("a", "host").inc(host)
    metrics.hit_tokens.labels("a", "disk").inc(disk)
    metrics.savings.count_tokens("a", "m@1", asked, disk)
    metrics.received_bytes.inc(asked)
    for each in seconds:
        metrics.request_seconds.labels("match").observe(each)
    return parse(generate_latest(metrics.registry).decode())


def test_rates_come_from_summed_counters_and_a_restart_makes_no_spike():
    before = {"one": reading(1000, host=1000, seconds=[5] * 50), "two": reading(0), "gone": reading(7000)}
    now = {
        "one": reading(1100, host=1100, seconds=[5] * 50 + [0.002] * 100),
        "two": reading(300, disk=100),
        "new": reading(9000),
    }
    shown = point(before, now, seconds=2)
    assert (shown["tiers"], shown["tenants"]) == ({"host": 0.25, "disk": 0.25}, {"a": 50})
    assert shown["throughput"]["store"] == 200
    assert shown["latency"] == {"match": pytest.approx(0.00298)}
    assert point(now, now, 2)["tiers"] == point(now, {}, 2)["latency"] == {}


def test_a_body_is_never_read_and_a_client_that_dribbles_is_cut_off(monkeypatch):
    monkeypatch.setattr(command, "REQUEST_SECONDS", 0.5)
    with contextlib.closing(Listener.open(Address("127.0.0.1", 0), "", False)) as listener:
        listener.serve(functools.partial(command._serve, None), at_most(32))
        with socket.create_connection(listener.address, 60) as client:
            client.sendall(b"POST /data HTTP/1.0\r\nContent-Length: 9999999999\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.0 501"
        with socket.create_connection(listener.address, 60) as client, pytest.raises(ConnectionError):
            for _ in range(3000):
                client.sendall(b"G")
                time.sleep(0.02)
