import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.system.simulation import faults
from tests.system.simulation.bugs import BUGS


def simulate(*flags):
    command = [sys.executable, "-m", "tests.system.simulation", *map(str, flags)]
    return subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)


def test_no_fault_breaks_an_invariant_and_a_seed_repeats_its_run():
    unseen = {"hit", "stored by ranks", "failed load", "expired lease", "evicted", "damaged"}
    unseen |= {"purged for good", "deleted for good"}
    unseen, seeds = unseen | {fault.__name__ for fault in faults.DAMAGING + faults.OTHERS}, []
    # Any change to the product gives a seed other faults.
    while len(seeds) < 16 or (unseen and len(seeds) < 64):
        result = simulate("--first", len(seeds), "--seeds", 8)
        assert not result.returncode, result.stderr
        *more, seen = result.stdout.splitlines()
        unseen, seeds = unseen - json.loads(seen).keys(), seeds + more
    assert not unseen
    assert simulate("--first", 3, "--seeds", 2).stdout.splitlines()[:2] == seeds[3:5]


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.long
def test_a_planted_bug_is_caught_and_its_seed_is_printed(name):
    result = simulate("--first", 0, "--seeds", 100, "--plant", name)
    assert re.match(r"seed \d+ failed", result.stderr), result.stderr
    assert re.search(f"AssertionError: .*({BUGS[name].complaint})", result.stderr), result.stderr
