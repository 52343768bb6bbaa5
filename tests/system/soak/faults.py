"""Each fault lasts for a `with` block, to which it names its victim, and checks that it has happened."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress

import numpy as np
from redis import ConnectionError as RedisConnectionError

import kvcairn
from benchmarks.rig import freeze, thaw
from benchmarks.rig.load import Arrays, Load
from tests.support import ATTENTION, PAGE_TOKENS, Run
from tests.system.soak.clients import SPACE, Ranks, register, tenancies
from tests.system.soak.servers import ADMIN, CREDENTIALS, TENANTS

FAULTS = ["kill", "silent_ranks", "purge", "failover", "freeze", "huge_quota"]
FAULTS += ["cut_off", "one_rank", "split", "typo", "lose_a_client"]
MISTAKES = {"silent_ranks", "one_rank", "huge_quota", "typo"}  # These may cost others no hits.
_PATIENCE_SECONDS, _LOOK_SECONDS = 120, 0.25  # Sentinels take half a minute to bring a server back.
_SILENT_TOKENS, _HALF_SENT_TOKENS = 120_000, 30_000  # Nearly half of a host tier, and an eighth.
_IDLE_TENANT = '[tenants.idle]\ncredentials = ["a-tenant-that-never-comes"]\nquota = "100Gi"\n'


class Faults:
    def __init__(self, stack, servers, chance):
        self._servers, self._chance = servers, chance
        self._caches = [
            stack.enter_context(kvcairn.connect(servers.address, timeout=30, credential=credential))
            for credential in CREDENTIALS.values()
        ]
        self._checks, self._unmet = Counter(), Counter()
        self._gone = []  # What must never hit: why not, and the cache, space and tokens to ask with.
        self._unfinished = []
        self._half_senders = [register(cache, 0, _HALF_SENT_TOKENS)[:2] for cache in self._caches]

    def _check(self, what, is_met):
        self._checks[what] += 1
        if not is_met:
            self._unmet[what] += 1
            print("NOT MET:", what)

    def _expect(self, what, condition):
        deadline, is_met = time.monotonic() + _PATIENCE_SECONDS, False
        while time.monotonic() < deadline:
            with suppress(
                RedisConnectionError
            ):  # A Sentinel ends the connections of a server that it changes.
                if is_met := condition():
                    break
            time.sleep(_LOOK_SECONDS)  # A look costs a node far more than a lookup does.
        self._check(what, is_met)

    def _expect_of_nodes(self, what, condition):
        self._expect(what, lambda: all(condition(node.state()) for node in self._servers.nodes))

    def _total(self, name, **labels):
        return sum(node.metric(name, **labels) for node in self._servers.nodes)

    def look_for_what_is_gone(self):
        for why, cache, space, tokens in self._gone:
            with cache.match(space, tokens) as hit:
                self._check(f"what was {why} never hits", not hit.length)

    def requirements(self):
        for write in self._unfinished:
            self._expect("an unfinished write ends, and stores nothing", lambda w=write: _is_dropped(w))
        self._expect("Redis has a primary and a replica at the end", self._servers.redis.is_whole)
        self._expect_of_nodes("every node uses Redis at the end", _uses_redis)
        self.look_for_what_is_gone()
        for what, checks in self._checks.items():
            yield f"{what}: {checks - self._unmet[what]} of {checks}", not self._unmet[what]

    def _victims(self, count, spared=()):
        nodes = [node for node in self._servers.all_nodes if node not in spared]
        return self._chance.sample([*nodes, self._servers.redis.primary()], count)

    @contextmanager
    def kill(self):
        (victim,) = self._victims(1, self._servers.never_killed)
        victim.kill()
        yield victim.host.ip
        victim.start()

    @contextmanager
    def freeze(self):
        (victim,) = self._victims(1)
        freeze(victim.process)
        yield victim.host.ip
        thaw(victim.process)

    @contextmanager
    def cut_off(self):
        (victim,) = self._victims(1)
        victim.host.cut_off()
        yield victim.host.ip
        victim.host.restore()

    @contextmanager
    def split(self):
        hosts = [victim.host for victim in self._victims(2, [self._servers.sharing])]
        for host in hosts:
            host.isolate()
        yield hosts[0].ip
        for host in hosts:
            host.restore()

    @contextmanager
    def lose_a_client(self):
        name, options = self._chance.choice(list(tenancies(self._servers).items()))
        with Load(clients=1, varied=True, kind=self._chance.choice([Arrays, Ranks]), **options) as doomed:
            yield name
            doomed.kill()

    @contextmanager
    def failover(self):
        redis, ips = self._servers.redis, {node.host.ip for node in self._servers.nodes}
        self._expect("Redis is ready for a failover", redis.is_whole)
        (old := redis.primary()).kill()
        (new,) = (server for server in redis.servers if server is not old)
        self._expect("a failover changes the primary", lambda: redis.primary() is new)
        written = self._total("redis_bytes_total", direction="written")

        def is_in_use():
            connected = {client["addr"].rpartition(":")[0] for client in new.client.client_list()}
            return (
                ips <= connected
                and all(_uses_redis(node.state()) for node in self._servers.nodes)
                and self._total("redis_bytes_total", direction="written") > written
            )

        self._expect("the nodes use the new primary", is_in_use)
        yield old.ip
        old.start()
        self._expect(
            "the old primary rejoins as a replica", lambda: redis.is_whole() and redis.primary() is new
        )

    def silent_ranks(self):
        return self._unfinished_writes(_SILENT_TOKENS, one_rank_sends=False)

    def one_rank(self):
        return self._unfinished_writes(_HALF_SENT_TOKENS, one_rank_sends=True)

    @contextmanager
    def _unfinished_writes(self, length, one_rank_sends):
        """Four for each tenant. Half of them are then cancelled, and the others left to expire."""
        abandoned, opened = self._total("stores_total", outcome="abandoned"), []
        for cache, (buffers, blocks) in zip(self._caches, self._half_senders, strict=True):
            sent, writes = cache.stats()["bytes_stored_tcp"], []
            for _ in range(4):
                tokens = np.random.default_rng(self._chance.getrandbits(64)).integers(0, 1 << 31, length)
                write = cache.prepare(SPACE, tokens)
                if ticket := write.ticket.result():
                    writes.append(write)
                    if one_rank_sends:
                        buffers.store(ticket, blocks).wait()
            self._gone.append(("left unfinished", cache, SPACE, tokens[:64].copy()))
            self._check("unfinished writes are opened", writes)
            if one_rank_sends:
                self._expect(
                    "one rank sends", lambda c=cache, sent=sent: c.stats()["bytes_stored_tcp"] > sent
                )
            opened += writes
        yield f"{len(opened)} writes"
        for write in opened[::2]:
            write.cancel()
        self._unfinished += opened
        self._expect(
            "the nodes count abandoned writes",
            lambda: self._total("stores_total", outcome="abandoned") > abandoned,
        )

    def huge_quota(self):
        return self._edit(
            TENANTS + _IDLE_TENANT, "takes a huge quota", lambda state: "idle" in state.tenant_names
        )

    def typo(self):
        return self._edit(
            TENANTS.replace("quota =", "qouta ="), "refuses a typo", lambda state: state.refused_files
        )

    @contextmanager
    def _edit(self, text, what, shows):
        self._servers.write_tenants(text)
        self._expect_of_nodes(f"every node {what}", shows)
        yield "tenants"
        self._servers.write_tenants(TENANTS)
        self._expect_of_nodes("every node takes the mended tenants file", lambda state: not shows(state))

    @contextmanager
    def purge(self):
        """Of a new model each time, so that no later rule stands in for one that was lost."""
        model = f"soak/purged-{self._chance.getrandbits(32)}"
        space = kvcairn.Space(f"{model}@1", ATTENTION.layout, PAGE_TOKENS)
        runs = [(cache, Run(100, seed)) for cache in self._caches for seed in range(4)]
        for cache, run in runs:
            run.store(cache, space)
        yield "a model"  # Meanwhile it is written behind, to the disks and to Redis.
        self._check("a model hits before its purge", sum(run.resumes_at(cache, space) for cache, run in runs))
        command = [sys.executable, "-m", "kvcairn_cli", "purge", "--model", model, "--json"]
        variables = {"KVCAIRN_CACHE": self._servers.address, "KVCAIRN_CREDENTIAL": ADMIN}
        done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
        outcome = json.loads(done.stdout or "{}")
        self._check("a purge succeeds", done.returncode == 0)
        self._check("a purge removes entries", outcome.get("entries") or outcome.get("redis_entries"))
        if done.returncode:
            print(outcome)
        self._gone += [("purged", cache, space, run.tokens) for cache, run in runs]


def _uses_redis(state):
    return state.redis.up and not state.redis.error


def _is_dropped(write):
    return write.stored.done() and not write.stored.result()
