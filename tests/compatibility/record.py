"""Write the golden files of a new format: `python -m tests.compatibility.record FOLDER`."""

import gzip
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import msgspec

import kvcairn
from benchmarks.rig import Redis, wait_for
from kvcairn.model.keys import Keys
from kvcairn.protocol import admin_messages
from kvcairn.util.address import Address
from kvcairn_node.config import Config
from kvcairn_node.index.quotas.shares import scope_of
from kvcairn_node.node import Node
from tests.compatibility import golden, samples

PURGE = admin_messages.Rule(9e10, samples.TENANT, "org/purged")


def _node(scratch, **settings):
    (scratch / "tenants.toml").write_text(samples.TENANTS)
    return Node(
        Config(Address("127.0.0.1", 0), None, 1 << 20, tenants=scratch / "tenants.toml", **settings)
    ).start()


def _connect(node):
    return kvcairn.connect(str(node.address), engine="golden", timeout=30, credential=samples.CREDENTIAL)


def _stored(folder, scratch):
    disk = {"disk": scratch / "disk", "disk_bytes": 1 << 20}
    with Redis(scratch) as redis, _node(scratch, redis=redis.url, **disk) as node, _connect(node) as cache:
        recorder, storage = node.services.recorder, node.storage
        recorder.fetch("golden")
        wait_for(lambda: cache._cluster.peers(30)[0].status.recording)
        samples.store_all(cache)
        samples.check_all(cache)
        wait_for(lambda: len(recorder._uses) == 2 * len(samples.SEQUENCES) and not len(storage._index.outbox))
        (folder / "trace.jsonl").write_bytes(
            msgspec.json.Encoder().encode_lines(recorder.fetch("golden").uses)
        )
        storage.purge([PURGE])
        node.services.redis.rules.share()
        client = redis.client
        values = {
            k: client.get(k) if client.type(k) == b"string" else client.hgetall(k)
            for k in sorted(client.keys())
        }
        golden.write(
            folder / "redis.jsonl",
            ([k, v if isinstance(v, bytes) else [*v.items()]] for k, v in values.items()),
        )

        with storage.locked() as index:
            extents = index.residency.disk.extents
            for runs in [extents.take(1) for _ in range(extents.free)][::2]:
                extents.give_back(runs)
            key = Keys(samples.SEQUENCES["attention"][0].info, samples.TOKENS).checkpoint(len(samples.TOKENS))
            index.pins.pin(pinned := index.tree.newest(scope_of(samples.TENANT) + key), 9e10)
        storage.save_pin(pinned, index.tree.generation[pinned])
        samples.store(cache, *samples.SCATTERED)
    for file in disk["disk"].iterdir():
        (folder / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))


def _ticket(folder, scratch):
    with _node(scratch) as node, _connect(node) as cache:
        samples.store_all(cache)
        with cache.match(samples.SEQUENCES["attention"][0], samples.TOKENS) as hit:
            (folder / "ticket").write_bytes(hit.ticket.to_bytes())


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    kvcairn.cache.socket = SimpleNamespace(gethostname=lambda: "pod")
    golden.write(folder / "digests.jsonl", golden.digests())
    with tempfile.TemporaryDirectory() as scratch:
        _stored(folder, Path(scratch))
        _ticket(folder, Path(scratch))
