"""A rule of the manual that is broken is refused by name, and harms nothing that runs."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

import kvcairn
from tests.support import ATTENTION, Run, empty_buffers, metric, wait_for


def in_a_child(work):
    """The child ends as a program does, through its `with` blocks, finalizers and exit handlers."""
    if not (child := os.fork()):
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def refuses(*calls):
    for call in calls:
        with pytest.raises(RuntimeError, match=r"before a fork: call kvcairn\.connect"):
            call()


def use_everything_in_a_child(address):
    with kvcairn.connect(address, timeout=30) as cache:
        old, new, objects = Run(64), Run(64, seed=1), cache.objects("things")
        stored = cache.store(ATTENTION, old.tokens, old.kv)
        stored.result()
        buffers, memory = empty_buffers(cache, 4)
        with cache.match(ATTENTION, old.tokens) as hit:
            write = cache.prepare(ATTENTION, new.tokens)
            ticket = write.ticket.result()

            def work():
                refuses(
                    hit.load,
                    cache.stats,
                    write.stored.result,
                    lambda: cache.match(ATTENTION, old.tokens),
                    lambda: cache.store(ATTENTION, old.tokens, old.kv),
                    lambda: cache.load(ATTENTION, hit.ticket),
                    lambda: objects.get(["key"]),
                    lambda: buffers.load(hit.ticket, range(4)),
                    lambda: buffers.store(ticket, range(4)),
                )
                write.cancel()
                assert stored.result() == 64
                with kvcairn.connect(address, timeout=30) as own:
                    assert own.load(ATTENTION, hit.ticket)[0].tobytes() == old.kv.tobytes()

            in_a_child(work)
            old.check(hit, ATTENTION)
        memory[:] = new.kv
        buffers.store(ticket, range(4)).wait()
        assert write.stored.result() == new.resumes_at(cache, ATTENTION) == 64
        assert not cache.stats()["bytes_loaded_tcp"], "the parent lost its shared memory"


def wait_in_a_child(address, node):
    run = Run(64)
    with kvcairn.connect(address, timeout=30) as cache:
        run.store(cache, ATTENTION)
        buffers, _ = empty_buffers(cache, 4)
        hit = cache.match(ATTENTION, run.tokens)
        os.kill(int(node), signal.SIGSTOP)
        try:
            futures = [
                cache.match_async(ATTENTION, run.tokens),
                cache.store(ATTENTION, run.tokens, run.kv),
                cache.prepare(ATTENTION, run.tokens).ticket,
                buffers.load(hit.ticket, range(4)).layers[0],
            ]
            in_a_child(lambda: refuses(*(future.result for future in wait(futures).done)))
        finally:
            os.kill(int(node), signal.SIGCONT)
        assert [futures[0].result().length, *(future.result() for future in futures[1:])] == [
            64,
            64,
            None,
            None,
        ]


def look_for_the_arena_in_a_child(address):
    def is_mapped():
        return "kvcairn-arena" in Path("/proc/self/maps").read_text()

    with kvcairn.connect(address, timeout=30) as cache:
        (run := Run(64)).store(cache, ATTENTION)
        buffers, _ = empty_buffers(cache, 4)
        with cache.match(ATTENTION, run.tokens) as hit:
            buffers.load(hit.ticket, range(4)).wait()
            in_a_child(lambda: sys.exit(is_mapped()))
            run.check(hit, ATTENTION)
        assert is_mapped() and not cache.stats()["bytes_loaded_tcp"]


def leave_a_child_behind(address):
    kvcairn.connect(address, timeout=30).prepare(ATTENTION, Run(64).tokens).ticket.result()
    if not os.fork():
        sys.stdin.read()
    os._exit(0)


def program(function, *arguments):
    """In an interpreter of its own, since pytest's is not to be forked and run to its end."""
    code = f"import sys, {__name__} as tests; tests.{function.__name__}(*sys.argv[1:])"
    return [sys.executable, "-c", code, *map(str, arguments)]


def test_a_forked_child_is_refused_and_its_clean_up_leaves_the_parent_working(node):
    subprocess.run(program(use_everything_in_a_child, node.address), check=True, timeout=120)


def test_a_forked_child_does_not_keep_the_node_s_memory_mapped(node):
    subprocess.run(program(look_for_the_arena_in_a_child, node.address), check=True, timeout=120)


def test_a_forked_child_does_not_wait_for_its_parent_s_futures(node_process):
    node = node_process()
    subprocess.run(program(wait_in_a_child, node.address, node.process.pid), check=True, timeout=120)


def test_a_child_does_not_hold_its_dead_parent_s_write_open(local_node):
    node = local_node(lease_seconds=3600)
    with subprocess.Popen(program(leave_a_child_behind, node.address), stdin=subprocess.PIPE) as parent:
        assert parent.wait() == 0
        wait_for(lambda: metric(node, "stores_total", outcome="abandoned"))


def test_a_hit_goes_to_another_process_only_as_its_ticket(cache):
    with cache.match(ATTENTION, [1]) as hit, pytest.raises(TypeError, match="send its ticket"):
        pickle.dumps(hit)


def test_threads_may_share_a_hit_until_one_closes_it(cache):
    run = Run(200)
    run.store(cache, ATTENTION)
    with cache.match(ATTENTION, run.tokens) as hit, ThreadPoolExecutor(4) as threads:
        list(threads.map(run.check, [hit] * 8, [ATTENTION] * 8))
        late = [threads.submit(run.check, hit, ATTENTION) for _ in range(8)]
        hit.close()
    assert all(isinstance(load.exception(), kvcairn.LoadFailed | None) for load in late)
    with pytest.raises(kvcairn.LoadFailed, match="this hit is closed"):
        hit.load()
    with pytest.raises(kvcairn.LoadFailed, match="given back"):
        cache.load(ATTENTION, hit.ticket)
    assert run.resumes_at(cache, ATTENTION) == 200


def test_one_array_for_two_layers_is_refused(node, connect):
    cache, run = connect(node), Run(64)
    run.store(cache, ATTENTION)
    layer = kvcairn.Buffer(np.zeros((2, 4, 16, 2, 64), np.float16), "split-kv-first", 16)
    with pytest.raises(ValueError, match="layers 0 and 1 are the same memory"):
        cache.register(ATTENTION, [layer] * 4)
    with cache.match(ATTENTION, run.tokens) as hit, pytest.raises(ValueError, match="the same memory"):
        hit.load([np.empty_like(run.kv[0])] * 4)


def test_text_is_not_taken_for_a_boolean():
    with pytest.raises(TypeError, match="shared_memory must be True or False"):
        kvcairn.connect("127.0.0.1:1", shared_memory="false")
