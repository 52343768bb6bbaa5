"""What a real Redis holds. A node must answer or miss, and a client must get the stored bytes or none."""

import contextlib

import msgspec

import kvcairn
from benchmarks.rig import Redis, wait_for
from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.maintenance import Maintenance
from kvcairn_node.server import session
from kvcairn_node.tiers.redis import entries
from kvcairn_node.tiers.shared import TierFailed
from tests.system.fuzz import script


def _dump(server, name):
    if server.type(name) == b"stream":
        return [name, [fields[b"rule"] for _, fields in server.xrange(name)], "stream"]
    if server.type(name) == b"string":
        return [name, server.get(name)]
    fields = server.hgetall(name).items()
    return [
        name,
        [[f, msgspec.msgpack.decode(v[4:]) if len(f) == 16 and b":h:" in name else v] for f, v in fields],
    ]


def _restore(pipeline, item):
    match item:
        case [bytes(name), bytes(value)]:
            pipeline.set(name, value)
        case [bytes(name), list(rules), "stream"]:
            for rule in rules:
                pipeline.xadd(name, {"rule": rule if isinstance(rule, bytes) else b""})
        case [bytes(name), list(fields)]:
            found = entries.keys_in([name])
            for field, value in (pair for pair in fields if isinstance(pair, list) and len(pair) == 2):
                if isinstance(field, bytes):
                    key = found[0] if found else b""
                    verbatim = entries.with_checksum(key, field, msgspec.msgpack.encode(value))
                    pipeline.hset(name, field, value if isinstance(value, bytes) else verbatim)


def prepare(folder):
    server = Redis(folder, launcher=["setpriv", "--pdeathsig", "KILL"])
    with (
        script.start_node(redis=server.url) as first,
        kvcairn.connect(str(first.address), timeout=30) as cache,
    ):
        script.use(cache)
        first.services.purging.drop([Rule(1.0, "tenant")])
        first.services.redis.rules.share()
        wait_for(lambda: not len(first.storage._index.outbox))
    example = [_dump(server.client, name) for name in sorted(server.client.keys())]

    Maintenance._repeat = lambda *_: None
    node, crashes, serve = script.start_node(redis=server.url), [], session._answer
    shared, cache = node.services.redis, kvcairn.connect(str(node.address), timeout=30)

    def answering(*arguments):
        try:
            serve(*arguments)
        except OSError:
            raise
        except Exception as error:
            crashes.append(error)
            raise

    def attempt(items):
        pipeline = server.client.pipeline(transaction=False).flushall()
        for item in items:
            _restore(pipeline, item)
        pipeline.execute(raise_on_error=False)
        node.storage.purges.__init__()
        shared.link.up = True
        for space in (script.SPACE, script.HYBRID):
            with cache.match(space, script.TOKENS) as hit, contextlib.suppress(kvcairn.LoadFailed):
                assert hit.load()[0].tobytes() == script.KV[..., : hit.length, :].tobytes()
        node.services.purging.drop([Rule(2.0, "another")])
        shared.keep_connected()
        node.services.redis.rules._start_over()
        with contextlib.suppress(TierFailed):
            node.services.redis.rules.share()
        node.services.shared.tier.knows_rules = True
        if crashes:
            raise crashes[0]

    session._answer = answering
    return [example], attempt
