from urllib.error import HTTPError

import numpy as np
import pytest

from kvcairn_node.observe import probes
from kvcairn_node.tiers.host import Arena
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, http_get, metric, wait_for


def test_metrics_count_what_happened_and_leave_out_the_probes(node, connect):
    cache, run = connect(node), Run(50)
    run.store(cache, HYBRID, 40)
    run.resumes_at(cache, HYBRID)
    for path in ("healthz", "readyz"):
        assert http_get(f"{node.url}/{path}") == "ok\n"
    expected = {
        "lookups_total": 1,
        "asked_tokens_total": 50,
        "hit_tokens_total": 40,
        "stores_total": 1,
        "pages": 2,
        "checkpoints": 1,
        "tier_capacity_bytes": 16 << 20,
        "tier_used_bytes": 2 * PAGE_BYTES + 5 * 4096,
        "errors_total": 0,
    }
    assert {name: metric(node, name) for name in expected} == expected
    wait_for(lambda: metric(node, "leases") == 0)


def test_a_node_whose_index_is_stuck_is_not_alive(node, monkeypatch):
    monkeypatch.setattr(probes, "TIMEOUT_SECONDS", 0.2)
    with node.storage.locked(), pytest.raises(HTTPError, match="503"):
        http_get(f"{node.url}/healthz")


def test_a_node_that_damages_bytes_is_not_ready(node, monkeypatch):
    addresses, calls = Arena.addresses, []

    def shifted_on_the_way_out(arena, spans):
        calls.append(spans)
        return addresses(arena, np.add(spans, (len(calls) - 1, 0)))

    monkeypatch.setattr(Arena, "addresses", shifted_on_the_way_out)
    with pytest.raises(HTTPError, match="503") as refusal:
        http_get(f"{node.url}/readyz")
    assert b"checksum" in refusal.value.read()


def test_a_node_full_of_leased_pages_is_ready(local_node, connect):
    node, run = local_node(2 * PAGE_BYTES), Run(32)
    cache = connect(node)
    run.store(cache, ATTENTION)
    with cache.match(ATTENTION, run.tokens) as hit:
        assert http_get(f"{node.url}/readyz") == "ok\n"
        run.check(hit, ATTENTION)
