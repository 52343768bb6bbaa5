"""The adapter against a real node. The checks are in scenarios.py, since they need LMCache's types."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.connectors import venvs

pytestmark = pytest.mark.xdist_group("lmcache-adapter")


@pytest.fixture(scope="module")
def check():
    """One process for all, since importing LMCache takes seconds."""
    command = [venvs.program("lmcache"), Path(__file__).with_name("scenarios.py")]
    environment = venvs.environment()
    environment.pop("KVCAIRN_CACHE", None)
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def check(*scenario):
            print(*scenario, file=process.stdin, flush=True)
            if failure := json.loads(process.stdout.readline() or '"scenarios.py has exited"'):
                pytest.fail(failure, pytrace=False)

        yield check
        process.kill()


def test_a_batch_comes_back_exactly_and_a_deleted_or_missized_object_is_a_miss(check, node_process):
    check("batches", node_process().address)


@pytest.mark.parametrize("way", ["shm", "tcp"])
def test_no_second_copy_of_an_object_is_held_on_the_way(check, node_process, way, tmp_path):
    check("no_copies", node_process("--host-memory", "64Mi").address, way, tmp_path)


def test_every_part_of_a_key_and_the_namespace_keep_objects_apart(check, node_process):
    check("keys", node_process().address)


def test_a_bad_setting_is_named(check, node_process):
    check("settings", node_process().address)


def test_a_frozen_dead_or_absent_cache_is_a_miss_and_one_that_recovers_is_used_again(check, node_process):
    node = node_process()
    check("sick_cache", node.address, node.process.pid)


def test_tasks_that_overflow_fail_or_come_too_late_still_complete(check):
    check("bounded_tasks")
