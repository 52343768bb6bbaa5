"""Headers and notes, with checksums that fit. A node must start on them or say why, and keep its books."""

import contextlib
import json
import struct

import msgspec

import kvcairn
from kvcairn.protocol.admin_messages import Rule
from kvcairn_kernels import crc32c
from kvcairn_node.config import StartError
from kvcairn_node.index.index import DiskContents, Index
from kvcairn_node.tiers.disk.files import Disk
from kvcairn_node.tiers.disk.headers import _BODY, HEADER_BYTES
from tests.support import check_invariants
from tests.system.fuzz import script

_SIZE = 256 << 10


def _body(item):
    with contextlib.suppress(struct.error, TypeError):
        return item if isinstance(item, bytes) else _BODY.pack(*item)


def prepare(folder):
    headers, notes = folder / "kvcairn-v1.headers", folder / "kvcairn-v1.notes"
    with (
        script.start_node(disk=folder, disk_bytes=_SIZE) as node,
        kvcairn.connect(str(node.address)) as cache,
    ):
        script.use(cache)
        node.services.purging.drop([Rule(1.0, "tenant")])
    table = headers.read_bytes()
    example = [[*_BODY.unpack_from(table, at)] for at in range(0, len(table), HEADER_BYTES)]
    example += [json.loads(line[9:]) for line in notes.read_text().split("\n")[1:]]

    def attempt(items):
        bodies = list(filter(None, map(_body, items)))
        headers.write_bytes(b"".join(body + crc32c(body).to_bytes(4, "little") for body in bodies))
        lines = [item.encode() if isinstance(item, str) else msgspec.json.encode(item) for item in items]
        notes.write_bytes(b"".join(b"\n%08x %b" % (crc32c(line), line) for line in lines if line[:1] != b"["))
        with contextlib.suppress(StartError), contextlib.closing(Disk(folder, _SIZE).open()) as disk:
            index = Index(
                node.storage._index.config,
                DiskContents(disk.extents, disk.slots, disk.recovered, disk.metadata.spaces),
            )
            check_invariants(index)
            index.purges.adopt([*disk.metadata.rules, Rule(1e10, model="fuzz@1")], 0)
            for record in disk.recovered:
                index.match([record.key], True)
                index.let_go(index.leases.end(None, index.acquire([record.key], record.key, False, 0).lease))
            index.apply_purges(range(1000))
            check_invariants(index)

    return [example], attempt
