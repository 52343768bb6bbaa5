"""Simulated engines. They use the public API, and check each answer and how long it took."""

import contextlib

import numpy as np

import kvcairn
from tests.system.simulation.model import HEAD_BYTES, HEADS, LAYERS, MIXED, SPACES, STRICT
from tests.system.simulation.world import Process

TIMEOUT, MOST_TOKENS, BLOCK = 1.0, 96, 4
BLOCKS = np.arange(MOST_TOKENS // BLOCK)
# A rank's load has the timeout for each request. A store may wait for room at each batch, on two nodes.
DEADLINES = {"match": TIMEOUT + 0.1, "close": TIMEOUT + 0.1, "load": 6 * TIMEOUT, "store": 60}


class Engine:
    """A process that holds conversations. For the first, two more processes move its bytes."""

    def __init__(self, run, tenant, number):
        self.tenant, self.sharded, self._number, self._values = tenant, number == 0, number, set()
        self._run, self._world, self._random = run, run.world, run.world.random
        self.ranks = [Rank(run, tenant, number) for number in range(2 * self.sharded)]
        self.start()

    def start(self):
        self.process = Process(f"engine of {self.tenant}")
        self.task = self._world.spawn(self.process, self._serve)

    def _serve(self):
        self.cache = self._run.connect(self.tenant)
        while not self._run.healing:
            space = self._random.choice([MIXED, STRICT] if self.sharded else SPACES)
            tokens = self._run.next_prompt()
            if self._random.random() < 0.2:  # The turn may come before it, during it or after it.
                self.cache.prefetch(space, tokens)
                self._world.sleep(self._random.expovariate(50))
            self.turn(space, tokens, careless=self._random.random() < 0.15)
            if self._random.random() < 0.2:
                self._use_an_object(self.cache.objects("objects"), f"{self.tenant} {self._number}")
            self._world.sleep(self._random.expovariate(5))

    def _use_an_object(self, objects, key):
        run, action = self._run, self._random.choice(["put", "get", "delete"])
        if action == "put" and objects.put([key], [value := self._random.randbytes(16)]) == [True]:
            self._values.add(value)
        elif action == "get":
            gone, (value,) = run.model.gone, objects.get([key])
            assert not value or bytes(value) not in gone, "it is back: a deleted object"
        elif action == "delete":
            run.seen["deleted for good"] += run.remove_for_good(self._values, lambda: objects.delete([key]))

    @contextlib.contextmanager
    def _timed(self, call):
        processes = [self.process, *(rank.process for rank in self.ranks)]
        started, freezes = self._world.now, [process.freezes for process in processes]
        was_frozen = any(process.thaws_at > started for process in processes)
        yield
        if not was_frozen and freezes == [process.freezes for process in processes]:
            seconds = self._world.now - started
            assert seconds <= DEADLINES[call], f"past its deadline: a {call} took {seconds:.2f} s"

    def turn(self, space, tokens, careless=False, store=True):
        """Returns how many tokens were loaded."""
        random, run, gone = self._random, self._run, self._run.model.gone
        with self._timed("match"):
            hit = self.cache.match(space, tokens)
        if careless:
            self._world.sleep(random.uniform(0, 1.5 * run.lease_seconds))
        kv, loaded = run.noise(LAYERS, 2, HEADS, len(tokens), HEAD_BYTES), 0
        if hit.length:
            with self._timed("load"), contextlib.suppress(kvcairn.LoadFailed):
                pages, state = self._load_shards(space, hit) if self.sharded else hit.load()
                run.model.check(self.tenant, space, tokens[: hit.length], pages, state, gone)
                kv[..., : hit.length, :], loaded = pages, hit.length
            run.seen["hit" if loaded else "failed load"] += 1
        if store:
            self._store(space, tokens, kv, hit if loaded else None)
        if careless and random.random() < 0.3:
            self.cache.pin(space, tokens, run.lease_seconds)
        if not (careless and random.random() < 0.5):
            with self._timed("close"):
                hit.close()
        return loaded

    def _store(self, space, tokens, kv, hit):
        state = {"ssm": self._run.noise(self._random.randrange(1, 9000))} if space.layout.recurrent else {}
        self._run.model.offer(self.tenant, space, tokens, kv, state)
        with self._timed("store"):
            if self.sharded:
                write = self.cache.prepare(space, tokens, after=hit)
                if ticket := write.ticket.result():
                    self._on_ranks(Rank.store, space, ticket, kv)
                self._run.seen["stored by ranks"] += bool((length := write.stored.result()) and ticket)
            else:
                length = self.cache.store(space, tokens, kv, state, after=hit).result()
        if length == len(tokens):
            self._run.model.finish(space, tokens, kv, state)

    def _load_shards(self, space, hit):
        kv = np.zeros((LAYERS, 2, HEADS, hit.length, HEAD_BYTES), np.uint8)
        if not self._on_ranks(Rank.load, space, hit.ticket, kv):
            raise kvcairn.LoadFailed("a rank failed or died")
        return kv, {}

    def _on_ranks(self, job, *arguments):
        """Whether both finished."""
        finished = []
        tasks = [
            self._world.spawn(rank.process, rank.attempt, job, arguments, finished)
            for rank in self.ranks
            if rank.process.alive
        ]
        self._world.wait(lambda: all(task.dead or not task.process.alive for task in tasks))
        return len(finished) == len(self.ranks)


class Rank:
    def __init__(self, run, tenant, number):
        self._run, self._tenant, self._number = run, tenant, number
        self.start()

    def start(self):
        self.process, self._cache, self._idle = Process(f"rank {self._number}"), None, {MIXED: [], STRICT: []}

    def attempt(self, job, arguments, finished):
        """A job of an engine that has died may still be under way, so each has memory of its own."""
        space, ticket, kv = arguments
        self._cache = self._cache or self._run.connect(self._tenant)
        memory, buffers = self._idle[space].pop() if self._idle[space] else self._register(space)
        with contextlib.suppress(kvcairn.LoadFailed):
            job(self, buffers, memory.reshape(LAYERS, 2, MOST_TOKENS, HEAD_BYTES), ticket, kv)
            finished.append(self)
        self._idle[space].append((memory, buffers))

    def _register(self, space):
        memory = np.zeros((LAYERS, 2, len(BLOCKS), BLOCK, 1, HEAD_BYTES), np.uint8)
        layers = [kvcairn.Buffer(layer, "split-kv-first", BLOCK) for layer in memory]
        return memory, self._cache.register(space, layers, rank=self._number, ranks=HEADS)

    def store(self, buffers, memory, ticket, kv):
        memory[:, :, : kv.shape[3]] = kv[:, :, self._number]
        buffers.store(ticket, BLOCKS).wait()

    def load(self, buffers, memory, ticket, kv):
        memory[:] = 0
        buffers.load(ticket, BLOCKS, by_layer=self._run.world.random.random() < 0.5).wait()
        kv[:, :, self._number] = memory[:, :, : kv.shape[3]]
