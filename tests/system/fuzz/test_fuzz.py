import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.system.fuzz import TARGETS

FINDINGS = Path(__file__).parent / "findings"


def fuzz(target, folder, *arguments):
    pytest.importorskip("atheris")
    result = subprocess.run(
        # `timeout` forks: libFuzzer would count pytest's peak memory, which a direct child inherits.
        ["timeout", "300", sys.executable, "-m", "tests.system.fuzz", target, *arguments],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"FUZZ_FOLDER": str(folder)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert not result.returncode, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stderr


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.long
def test_a_short_run_finds_new_paths_and_no_crash(target, tmp_path):
    log = fuzz(target, tmp_path, "-seed=1", "-runs=500")
    first, last = (int(re.search(rf"{event} +cov: (\d+)", log)[1]) for event in ("INITED", "DONE"))
    assert 100 < first < last


@pytest.mark.parametrize("finding", sorted(FINDINGS.glob("*/*")), ids=lambda path: path.name)
def test_an_input_that_once_failed_passes(finding, tmp_path):
    fuzz(finding.parent.name, tmp_path, "-timeout=25", finding)
