"""One seed: a cluster and its traffic, a time of faults, and a time in which all must be well again."""

import logging
import os
from collections import Counter

import numpy as np
import redis.connection
from greenlet import getcurrent

import kvcairn
from kvcairn.util.address import Address
from kvcairn_node.config import Config, Eviction, WritePolicy
from kvcairn_node.tiers.redis.link import RedisLink
from tests.system.simulation import faults, memory, network, nodes, world
from tests.system.simulation.engines import MOST_TOKENS, TIMEOUT, Engine
from tests.system.simulation.faults import TENANTS
from tests.system.simulation.model import HYBRID, MIXED, STRICT, Model

FAULTS = 40
# A node gives up on a silent client after 10 s, and on a write after its lease.
HEALING_SECONDS = 30


class _NoTracebacks(logging.Handler):
    """The product logs what it did not expect, and goes on. Here that is a failure."""

    def emit(self, record):
        if record.exc_info:
            getcurrent().parent.throw(*record.exc_info)


class Run:
    def __init__(self, seed, folder, redis_server, wanted=()):
        """`wanted` are faults that it has for certain, with what they need."""
        self.world, self.model, self.seen = world.World(seed), Model(), Counter()
        random, self._folder = self.world.random, folder
        self.redis = (
            redis_server.client if random.random() < 0.5 or faults.power_cut_after_a_purge in wanted else None
        )
        self.redis_returns_at, self._redis_url = 0.0, redis_server.url
        self.lease_seconds, self.damages = random.choice([0.5, 2]), random.random() < 0.5 and not wanted
        self.damages |= any(fault in faults.DAMAGING for fault in wanted)
        self.has_tenants, self._prompts = random.random() < 0.4 or faults.edited_tenants in wanted, [[]]
        self._wanted, self.starts, self.snapshot = list(wanted), 0, {}
        self.edits, self.revoked = 0, set()  # Of the tenants file; the tenants that it has no credential for.
        self.healing, self.stopping, self._pending = False, [], []
        self.traps = []  # Each is for the next client that is told of a place in an arena.
        self._addresses = [Address("127.0.0.1", 7000 + n) for n in range(random.choice([1, 1, 2, 3]))]

    def play(self):
        world.install(self.world)
        network.install(self.world)
        memory.install(self)
        nodes.install(self)
        self._reach_redis_in_turn()
        logging.logThreads = False
        logging.getLogger("kvcairn").addHandler(_NoTracebacks())
        self.world.run(self._phases)

    def _reach_redis_in_turn(self):
        send, connect = redis.connection.Connection.send_packed_command, RedisLink._connect

        def sending(*arguments, **options):
            if hasattr(getcurrent().process, "machine"):
                self.world.do_io()
                if self.world.now < self.redis_returns_at:
                    raise redis.ConnectionError("Redis is down")
            send(*arguments, **options)

        redis.connection.Connection.send_packed_command = sending
        RedisLink._connect = lambda link, kind, seconds: connect(link, kind, 60)  # Those are real seconds.

    # For engines and faults

    def connect(self, tenant):
        return kvcairn.connect(
            ",".join(map(str, self._addresses)),
            timeout=TIMEOUT,
            shared_memory=self.world.random.random() < 0.5,
            credential=f"the credential of {tenant}",
        )

    def edit_tenants(self, text=TENANTS):
        self.edits, self.revoked = (
            self.edits + 1,
            {name for name in "ab" if f'"the credential of {name}"' not in text},
        )
        (file := self._folder / "tenants.toml").write_text(text)
        os.utime(file, (self.edits, self.edits))

    def remove_for_good(self, contents, command):
        """If it says that it worked, they must stay gone. Without sound disks, that holds until a restart."""
        doomed, starts = frozenset(contents), self.starts
        if worked := command() and (starts == self.starts or self.keeps_rules):
            self.model.gone |= doomed
        return worked

    @property
    def keeps_rules(self):
        return not self.damages and all(config.disk for config in self._configs)

    def noise(self, *shape):
        noise = np.frombuffer(self.world.random.randbytes(int(np.prod(shape))), np.uint8).reshape(shape)
        return noise & self.world.random.choice([255, 15])  # The second compresses.

    def next_prompt(self):
        """A recent one again, its next turn, or a branch of it. All tenants and spaces use the same."""
        random = self.world.random
        old = random.choice(self._prompts[-6:])
        kept = old[: random.randrange(len(old) + 1)] if random.random() < 0.2 or len(old) > 80 else old
        added = [random.randrange(1000) for _ in range(random.choice([0, 1, 8, 13, 30]) or not kept)]
        self._prompts.append((kept + added)[:MOST_TOKENS])
        return self._prompts[-1]

    def one_of(self, choices):
        return [self.world.random.choice(choices)] if choices else []

    def duration(self):
        return self.world.random.choice([0.1, 1, 3, 12])

    def later(self, seconds, job):
        self._pending.append(
            self.world.spawn(world.Process("fate"), lambda: (self.world.sleep(seconds), job()))
        )

    # The phases

    def _config(self, address):
        random, tenants = self.world.random, self._folder / "tenants.toml"
        disk_bytes = random.choice([0, 256 << 10, 1 << 20][faults.power_cut_after_a_purge in self._wanted :])
        disks = random.choice([1, 2]) if disk_bytes else 1
        return Config(
            address,
            None,
            random.choice([64 << 10, 256 << 10] if disk_bytes else [192 << 10, 512 << 10]),
            self._folder / str(address.port) if disk_bytes else None,
            disk_bytes // disks,
            extra_disks=(self._folder / f"{address.port}-extra",) * (disks - 1),
            write_policy=random.choice(list(WritePolicy)),
            policy=random.choice(list(Eviction)),
            max_checkpoints=random.choice([4, 1000]),
            lease_seconds=self.lease_seconds,
            peers=tuple(self._addresses),
            redis=self._redis_url if self.redis else None,
            tenants=tenants if self.has_tenants else None,
        )

    def _phases(self):
        self.edit_tenants()
        self._configs = list(map(self._config, self._addresses))
        self.machines = [nodes.Machine(self, config) for config in self._configs]
        tenants = "abab" if self.has_tenants else "aaa"
        self.engines = [Engine(self, tenant, number) for number, tenant in enumerate(tenants)]
        self._harm()
        self._heal()
        self._require_hits()

    def _harm(self):
        random = self.world.random
        chosen = (
            random.sample(faults.OTHERS, random.randint(2, 8))
            + faults.DAMAGING * self.damages
            + 3 * self._wanted
        )
        for _ in range(FAULTS):
            # By steps and not by time, so that faults fall into the middle of calls.
            due = self.world.steps + random.expovariate(1 / 600)
            self.world.wait(lambda: self.world.steps >= due)  # noqa: B023
            fault = random.choice(chosen)
            self.seen[fault.__name__] += fault(self)

    def _heal(self):
        self.healing, self.traps = True, []
        self.edit_tenants()
        for machine in self.machines:
            machine.tears = 0

        def is_quiet():
            stopped = not any(process.alive for process in self.stopping)
            return stopped and all(task.dead for task in [*self._pending, *(e.task for e in self.engines)])

        assert self.world.wait(is_quiet, 120), "past its deadline: a call never returned"
        ends = [self.redis_returns_at, *(max(m.full_until, m.hangs_until) for m in self.machines)]
        ends += [part.process.thaws_at for e in self.engines for part in (e, *e.ranks, *self.machines)]
        self.world.sleep(max(0, max(ends) - self.world.now) + 3)
        for _ in range(HEALING_SECONDS):
            if not any(held := [machine.held() for machine in self.machines]):
                break
            self.world.sleep(1)
        assert not any(held), f"a leak: at rest the nodes have {held}"
        for machine in self.machines:
            errors = machine.node.services.metrics
            self.seen["expired lease"] += int(errors.totals(errors.errors, "kind")["lease_expired"])

    def _require_hits(self):
        for reader in self.engines:
            writer = next(
                other for other in self.engines if other.tenant == reader.tenant and other is not reader
            )
            for space in [MIXED, STRICT] if reader.sharded or writer.sharded else [MIXED, HYBRID]:
                tokens = [self.world.random.randrange(1000, 1 << 20) for _ in range(11)]
                before = [engine.cache.stats() for engine in (writer, reader)]
                self._in(writer, space, tokens)
                loaded = self._in(reader, space, tokens, False, False)
                counts = [e.cache.stats() - old for e, old in zip((writer, reader), before, strict=True)]
                assert loaded == len(tokens), f"hits have not returned: {counts}"

    def _in(self, engine, *arguments):
        results = []
        self.world.spawn(engine.process, lambda: results.append(engine.turn(*arguments)))
        assert self.world.wait(lambda: results, 120), "past its deadline: a call never returned"
        return results[0]
