import threading

import numpy as np
import pytest

from kvcairn.objects import LANES
from kvcairn.protocol.dialer import Connection
from tests.support.clusters import cli


@pytest.mark.parametrize("shared_memory", [True, False])
def test_batches_of_objects_are_put_found_replaced_and_deleted(nodes, client, shared_memory):
    cluster, random = nodes(3), np.random.default_rng(0)
    writer = client(cluster.address).objects("things")
    cache = client(cluster.address, shared_memory=shared_memory)
    reader = cache.objects("things")
    values = {f"key {n}": random.bytes(n) for n in range(600)} | {b"\0large": random.bytes(5_000_001)}
    keys = list(values)
    assert writer.put(keys, list(values.values())) == [True] * 601
    assert reader.get([*keys, "absent"]) == [*values.values(), None]
    assert cache.objects("others").exists(keys[:2]) == [False, False]

    for value in (b"second", b"third, longer", b"second"):
        writer.put(["key 5"], [value])
        assert reader.get(["key 5"]) == [value]
    assert reader.delete(keys[1:])
    assert writer.exists(keys[:3]) == [True, False, False]
    assert cluster.total("pages") == 1


def test_objects_move_straight_between_arrays(nodes, client):
    objects = client(nodes(1).address).objects("things")
    value, out, small = (
        np.arange(1000, dtype=np.float32).reshape(10, 100),
        np.zeros(1001, np.float32),
        bytearray(8),
    )
    objects.put(["a"], [value])
    first, second = objects.get(["a", "a"], [out, small])
    assert (len(first), second) == (4000, None)
    assert out.tobytes() == value.tobytes() + bytes(4)
    for call, message in [
        (lambda: objects.put(["a"], [value.T]), "contiguous"),
        (lambda: objects.put(["a", "b"], [value]), "2 keys for 1"),
        (lambda: objects.get("a"), "a list of"),
        (lambda: objects.get(["a"], [b"fixed"]), "read-only"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_the_objects_of_a_batch_move_at_the_same_time(nodes, client, monkeypatch):
    objects = client(nodes(1).address, shared_memory=False).objects("things")
    all_in_motion, movers = threading.Barrier(LANES, timeout=30), set()

    def together(move):
        def wait_and_move(*arguments):
            movers.add(threading.current_thread())
            all_in_motion.wait()
            return move(*arguments)

        return wait_and_move

    for name in ("send_bulk", "receive_bulk"):
        monkeypatch.setattr(Connection, name, together(getattr(Connection, name)))
    keys = [f"key {n}" for n in range(3 * LANES)]
    values = [key.encode() * 1000 for key in keys]
    assert all(objects.put(keys, values))
    assert objects.get(keys) == values
    assert len(movers) == 2 * LANES
    assert not any(thread.is_alive() for thread in movers)


def test_the_last_value_of_a_key_in_one_batch_wins(nodes, client):
    cluster = nodes(2)
    objects = client(cluster.address).objects("things")
    assert objects.put(["a"] * 20, [b"%d" % n for n in range(20)]) == [True] * 20
    assert objects.get(["a"]) == [b"19"]
    assert cluster.total("pages") == 1
    assert (objects.put([], []), objects.get([])) == ([], [])


def test_objects_outlive_their_node_in_redis_and_a_delete_or_purge_reaches_there(nodes, redis, client):
    cluster = nodes(2, "--redis", redis.url)
    objects = client(cluster.address).objects("things")
    objects.put(["kept", "replaced", "deleted"], [b"1", b"2", b"3"])
    cluster.settle()
    objects.put(["replaced"], [b"22"])
    assert objects.delete(["deleted"])
    cluster.settle()
    for number in range(2):
        cluster.restart(number)
    objects = client(cluster.address).objects("things")
    assert objects.get(["kept", "replaced", "deleted"]) == [b"1", b"22", None]
    cli("purge", "--model", "things", "--cache", cluster.address)
    assert objects.exists(["kept", "replaced"]) == [False, False]


def test_a_delete_outlives_a_kill_and_a_dead_cache_raises_nothing(nodes, client):
    cluster = nodes(1, disks=True)
    objects = client(cluster.address).objects("things")
    objects.put(["kept", "deleted"], [b"1", b"2"])
    objects.delete(["deleted"])
    cluster[0].kill()
    assert (objects.put(["a"], [b""]), objects.get(["kept"]), objects.delete(["kept"])) == (
        [False],
        [None],
        False,
    )
    cluster.restart(0)
    assert objects.get(["kept", "deleted"]) == [b"1", None]
