import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.system.simulation.__main__ import FAULTS
from tests.system.simulation.bugs import BUGS


def simulate(*flags):
    command = [sys.executable, "-m", "tests.system.simulation", *map(str, flags)]
    return subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)


def test_no_fault_breaks_an_invariant_and_a_seed_repeats_its_run():
    unseen = {"hit", "stored by ranks", "failed load", "expired lease", "evicted", "damaged"}
    unseen |= {"purged for good", "deleted for good"}
    unseen, seeds = unseen | FAULTS.keys(), []
    # Any change to the product gives a seed other faults. Those that chance leaves out are asked for.
    while unseen and len(seeds) < 32:
        wanted = [f"--fault={name}" for name in sorted(unseen & FAULTS.keys()) if seeds]
        result = simulate("--first", len(seeds), "--seeds", 2 if seeds else 6, *wanted)
        assert not result.returncode, result.stderr
        *more, seen = result.stdout.splitlines()
        unseen, seeds = unseen - {name for name, count in json.loads(seen).items() if count}, seeds + more
    assert not unseen
    assert simulate("--first", 3, "--seeds", 1).stdout.splitlines()[0] == seeds[3]


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.long
def test_a_planted_bug_is_caught_and_its_seed_is_printed(name):
    result = simulate("--first", 0, "--seeds", 100, "--plant", name)
    assert re.match(r"seed \d+ failed", result.stderr), result.stderr
    assert re.search(f"AssertionError: .*({BUGS[name].complaint})", result.stderr), result.stderr
