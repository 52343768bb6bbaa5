"""Trace files. Each must be replayed, or refused with a message."""

import contextlib
import gzip

import msgspec

from kvcairn.protocol.admin_messages import Asked, Wrote
from kvcairn.protocol.messages import Checkpoint
from kvcairn_cli.common.options import Failure
from kvcairn_cli.replay import offline
from kvcairn_cli.replay.traces import read_trace
from kvcairn_node.config import Eviction
from kvcairn_node.index.eviction import turns


def prepare(folder):
    turns._MARK_SLOTS = 1 << 8
    mooncake = [
        {"timestamp": n, "input_length": 1100, "output_length": 5, "hash_ids": [1, 2, n]} for n in (3, 4)
    ]
    request = {"t": 1.0, "in": 9, "out": 2, "hash_ids": [1, 2, 3]}
    agent = {"block_size": 4, "requests": [request, {"t": 2, "requests": [request]}]}
    shape, key = (1.0, "default", bytes(range(48)), 4, True), bytes(range(100, 116))
    recorded = [Wrote(*shape, 100, Checkpoint(key, 9, 50, key), key, 5, 4), Asked(*shape, 10, {9: key})]
    text = b"\r\n".join(map(msgspec.json.encode, recorded))

    def attempt(items):
        lines = (item if isinstance(item, bytes) else msgspec.json.encode(item) + b"\n" for item in items)
        (folder / "trace").write_bytes(b"".join(lines))
        with contextlib.suppress(Failure):
            assert (
                0 <= offline.replay(read_trace([folder / "trace"]), 8 << 20, Eviction.LEARNED).hit_rate <= 1
            )

    return [
        mooncake,
        [agent],
        msgspec.to_builtins(recorded, builtin_types=[bytes], str_keys=True),
        [text],
        [gzip.compress(text)],
    ], attempt
