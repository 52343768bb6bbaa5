"""What goes wrong. Each seed picks some of these, and each fault says whether it found something to harm."""

from kvcairn.cluster.purging import purge_cluster
from kvcairn_node.config import OnStop
from tests.system.simulation.model import MIXED, SPACES
from tests.system.simulation.network import Socket

TENANTS = """
[admin]
credentials = ["the credential of admin"]
[tenants.a]
credentials = ["the credential of a"]
quota = "96Ki"
[tenants.b]
credentials = ["the credential of b"]
"""
_EDITS = [
    TENANTS,
    TENANTS + '[tenants.idle]\ncredentials = ["the credential of idle"]\nquota = "100Gi"',
    TENANTS.replace("96Ki", "64Ki"),
    TENANTS.replace("the credential of b", "a new credential for b") + 'quota = "100 Mio"',
    TENANTS.replace('"the credential of a"', "") + "[oops",
]


def _running(run):
    return [machine for machine in run.machines if machine.node and machine.process.alive]


def _restart(run, victims):
    for victim in run.one_of([victim for victim in victims if victim.process.alive]):
        run.world.kill(victim.process)
        run.later(run.world.random.expovariate(1), victim.start)
        return True
    return False


def _freeze(run, victims):
    for victim in run.one_of(victims):
        run.world.freeze(victim.process, run.duration())
    return bool(victims)


def killed_node(run):
    return _restart(run, run.machines)


def killed_engine(run):
    return _restart(run, run.engines)


def killed_rank(run):
    return _restart(run, [rank for engine in run.engines for rank in engine.ranks])


def frozen_node(run):
    return _freeze(run, run.machines)


def frozen_engine(run):
    return _freeze(run, [part for engine in run.engines for part in (engine, *engine.ranks)])


def stopped_node(run):
    def stop(machine, process):
        machine.node.prepare_to_stop(run.world.random.choice(list(OnStop)), 5)
        run.later(0, lambda: machine.process is process and _restart(run, [machine]))

    for machine in run.one_of([machine for machine in _running(run) if machine.process not in run.stopping]):
        run.stopping.append(machine.process)
        run.world.spawn(machine.process, stop, machine, machine.process)
        return True
    return False


def broken_connection(run):
    for connection in run.one_of([each for each in Socket.connected if not each.ended]):
        connection.shutdown()
        return True
    return False


def _in_an_arena(run, name, cut_off):
    """It is counted once it has found its victim."""

    def spring(process, connection):
        run.seen[name] += 1
        run.world.freeze(process, run.duration())
        if cut_off:
            connection.shutdown()

    run.traps = [spring]
    return False


def frozen_in_an_arena(run):
    return _in_an_arena(run, "frozen_in_an_arena", cut_off=False)


def cut_off_in_an_arena(run):
    return _in_an_arena(run, "cut_off_in_an_arena", cut_off=True)


def _with_a_client(run, tenant, job):
    def client():
        with run.connect(tenant) as cache:
            job(cache)

    run.later(0, client)
    return True


def purge(run, then=bool):
    model = run.world.random.choice(SPACES).model

    def purging(cache):
        def command():
            done = purge_cluster(cache._cluster, model=model)
            return not (done.warnings or done.unreachable)

        run.seen["purged for good"] += run.remove_for_good(run.model.stored[model], command)
        then()

    return _with_a_client(run, "admin", purging)


def silent_ranks(run):
    def opening(cache):
        writes = [cache.prepare(MIXED, run.noise(96)) for _ in range(4)]
        assert not any(write.stored.result() for write in writes)

    return _with_a_client(run, run.world.random.choice("ab"), opening)


def edited_tenants(run):
    run.edit_tenants(run.world.random.choice(_EDITS))
    return run.has_tenants


def stepped_clock(run):
    """Of one process, or of all that one time server leads astray."""
    processes, random = [part.process for part in (*run.machines, *run.engines)], run.world.random
    ahead = random.choice([-86400, -600, 0, 600, 86400])
    for process in random.choice([processes, run.one_of(processes)]):
        process.clock_ahead = ahead
    return True


def rolled_back_redis(run):
    """It takes a snapshot, or goes back to the last, as a replica that is promoted does."""
    if not run.redis:
        return False
    if not run.snapshot or run.world.random.random() < 0.4:
        run.snapshot = _snapshot(run)
        return False
    _go_back(run, run.snapshot)
    return True


def power_cut_after_a_purge(run):
    def cut():
        _go_back(run, snapshot)
        for machine in run.machines:
            _restart(run, [machine])

    snapshot = _snapshot(run) if run.redis else {}
    return bool(run.redis) and purge(run, cut)


def _snapshot(run):
    return {key: run.redis.dump(key) for key in run.redis.scan_iter()}


def _go_back(run, snapshot):
    itself = run.redis.get_connection_kwargs()
    promotion = run.redis.pipeline(transaction=False)
    promotion.execute_command("REPLICAOF", itself["host"], itself["port"])
    promotion.execute_command("REPLICAOF", "NO", "ONE").flushall().execute()
    for key, value in snapshot.items():
        run.redis.restore(key, 0, value)


def _on_a_disk(run, name, value):
    for machine in run.one_of([machine for machine in run.machines if machine.config.disk]):
        setattr(machine, name, value)
        return True
    return False


def full_disk(run):
    return _on_a_disk(run, "full_until", run.world.now + run.duration())


def hanging_disk(run):
    return _on_a_disk(run, "hangs_until", run.world.now + run.duration())


def torn_write(run):
    return _on_a_disk(run, "tears", 2)


def _flip(run, memory):
    memory[run.world.random.randrange(len(memory))] ^= 1 << run.world.random.randrange(8)


def flipped_bit_in_memory(run):
    for machine in run.one_of(_running(run)):
        _flip(run, machine.node.storage.arena._view)
        return True
    return False


def flipped_bit_on_disk(run):
    configs = [machine.config for machine in run.machines if machine.config.disk]
    folders = [folder for config in configs for folder in (config.disk, *config.extra_disks)]
    for file in run.one_of([f for folder in folders for f in sorted(folder.glob("*")) if f.stat().st_size]):
        _flip(run, content := bytearray(file.read_bytes()))
        file.write_bytes(content)
        return True
    return False


def flipped_bit_in_redis(run):
    for key in run.one_of(sorted(run.redis.keys()) if run.redis else []):
        if run.redis.type(key) == b"hash":
            field, value = run.world.random.choice(sorted(run.redis.hgetall(key).items()))
            _flip(run, damaged := bytearray(value or b"?"))
            run.redis.hset(key, field, bytes(damaged))
        elif run.redis.type(key) == b"string":
            _flip(run, damaged := bytearray(run.redis.get(key)))
            run.redis.set(key, bytes(damaged))
        return True
    return False


def lost_redis_keys(run):
    keys = sorted(run.redis.keys()) if run.redis else []
    return bool(
        keys and run.redis.delete(*run.world.random.choices(keys, k=run.world.random.choice([1, 50])))
    )


def redis_down(run):
    run.redis_returns_at = run.world.now + run.duration()
    return bool(run.redis)


DAMAGING = [torn_write, flipped_bit_in_memory, flipped_bit_on_disk, flipped_bit_in_redis]
OTHERS = [
    *(killed_node, killed_engine, killed_rank, frozen_node, frozen_engine, stopped_node, broken_connection),
    *(purge, full_disk, hanging_disk, lost_redis_keys, redis_down, frozen_in_an_arena, cut_off_in_an_arena),
    *(silent_ranks, edited_tenants, stepped_clock, rolled_back_redis, power_cut_after_a_purge),
]
