import errno
import time

import pytest

from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.config import StartError
from kvcairn_node.tiers.disk.files import Disk
from tests.support import HYBRID, Run, metric, wait_for
from tests.support.clusters import A, B, replace, settle, tenants_file

pytestmark = pytest.mark.usefixtures("quick_maintenance")


def with_retention(time):
    return tenants_file().replace("[tenants.b]", f'retention = "{time}"\n[tenants.b]')


def test_what_has_expired_is_gone_from_memory_the_disks_file_and_redis(
    local_node, connect, tenants, redis, tmp_path
):
    node = local_node(tenants=tenants, redis=redis.url, disk=tmp_path / "disk", disk_bytes=4 << 20)
    brief, lasting = connect(node, credential=A), connect(node, credential=B)
    earlier, later, kept = (Run(40, seed) for seed in range(3))

    def on_disk(run):
        return run.kv[0, 0, 0, :2].tobytes() in (tmp_path / "disk/kvcairn-v1.data").read_bytes()

    kept.store(lasting, HYBRID), settle(node)
    chunks = set(redis.client.keys("kvcairn:1:c:*"))
    earlier.store(brief, HYBRID), settle(node)
    purged = Run(40, seed=9)
    purged.store(brief, HYBRID, run="purged"), settle(node)
    node.services.purging.drop([Rule(1.0, origin="purged", order=1 << 60)])
    assert on_disk(earlier) and on_disk(purged)
    replace(tenants, with_retention("2s"))
    wait_for(lambda: node.storage.purges.retention.by_tenant)
    assert later.store(brief, HYBRID) == 40
    wait_for(lambda: not metric(node, "tenant_used_bytes", tenant="a"))
    assert (earlier.resumes_at(brief, HYBRID), later.resumes_at(brief, HYBRID)) == (0, 0)
    wait_for(lambda: not any(map(on_disk, (earlier, later, purged))))
    assert on_disk(kept) and kept.resumes_at(lasting, HYBRID) == 40
    assert earlier.store(brief, HYBRID) == 40
    settle(node), node.close()  # Redis needs no node for it.
    wait_for(lambda: set(redis.client.keys("kvcairn:1:c:*")) == chunks)


@pytest.mark.parametrize("step", ["erase", "scrub"])
def test_what_expired_while_the_disk_failed_is_erased_when_it_works_again(
    local_node, connect, monkeypatch, tmp_path, step
):
    disk = {"disk": tmp_path / "disk", "disk_bytes": 4 << 20}
    node, run, now = local_node(retention_seconds=20, **disk), Run(40), time.time
    run.store(connect(node), HYBRID)
    wait_for(lambda: not metric(node, "disk_queue_entries"))

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as failing:
        failing.setattr(Disk, step, fail)
        monkeypatch.setattr(time, "time", lambda: now() + 21)
        wait_for(lambda: not metric(node, "pages") and metric(node, "errors_total", kind="disk_write"))
    wait_for(lambda: run.kv[0, 0, 0, :2].tobytes() not in (tmp_path / "disk/kvcairn-v1.data").read_bytes())
    node.close()
    assert run.resumes_at(connect(local_node(**disk)), HYBRID) == 0


@pytest.mark.parametrize("same_bytes", [True, False])
def test_a_store_that_computed_its_prefix_does_not_expire_with_an_older_one(
    local_node, connect, monkeypatch, same_bytes
):
    cache, first, now = connect(local_node(retention_seconds=600)), Run(64), time.time
    later = first.branch(32, 64, seed=1)
    if not same_bytes:
        later = Run(64, seed=2, tokens=later.tokens)
    first.store(cache, HYBRID)
    monkeypatch.setattr(time, "time", lambda: now() + 500)
    later.store(cache, HYBRID)
    monkeypatch.setattr(time, "time", lambda: now() + 700)
    assert (first.resumes_at(cache, HYBRID), later.resumes_at(cache, HYBRID)) == (0, 64)


@pytest.mark.parametrize("ahead", [-1e6, 1e6])
def test_an_engines_clock_neither_shortens_nor_lengthens_it(local_node, connect, monkeypatch, ahead):
    node, run = local_node(retention_seconds=600), Run(40)
    cache = connect(node)
    origin = cache._origin()
    monkeypatch.setattr(
        cache, "_origin", lambda _: type(origin)("", "", "", origin.time + ahead, born=origin.born)
    )
    assert run.store(cache, HYBRID) == run.resumes_at(cache, HYBRID) == 40
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 601)
    assert run.resumes_at(cache, HYBRID) == 0


@pytest.mark.parametrize(
    ("written", "why"), [("7", "has no unit"), ("1 week", "not a duration"), ("0s", "at least 1")]
)
def test_a_mistyped_retention_is_refused(local_node, tenants, written, why):
    replace(tenants, with_retention(written))
    with pytest.raises(StartError, match=f"retention of tenant a.*{why}"):
        local_node(tenants=tenants)
