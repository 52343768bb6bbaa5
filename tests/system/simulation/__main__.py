"""Whole clusters under seeded faults: `python -m tests.system.simulation --first 0 --seeds 1000`."""

import argparse
import faulthandler
import gc
import json
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from benchmarks.rig import Redis
from tests.system.simulation.bugs import BUGS
from tests.system.simulation.faults import DAMAGING, OTHERS
from tests.system.simulation.run import Run

FAULTS = {fault.__name__: fault for fault in DAMAGING + OTHERS}
REAL_SECONDS = 300  # For a loop that never waits.


def _play(seed, folder, redis, faults):
    gc.disable()  # A collection would run finalizers at times that no seed decides.
    faulthandler.dump_traceback_later(REAL_SECONDS, exit=True)
    run, failure = Run(seed, folder, redis, faults), ""
    try:
        run.play()
    except Exception:  # noqa: BLE001
        configs = "".join(f"{machine.config}\n" for machine in run.machines)
        failure = f"at step {run.world.steps}, with\n{configs}{traceback.format_exc(-6)}"
    return {"failure": failure, "steps": run.world.steps, "trace": run.world.trace, "seen": run.seen}


def _in_a_child(seed, redis, faults):
    redis.client.flushall(), redis.client.script_flush()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as result:
        if not (child := os.fork()):
            try:
                json.dump(_play(seed, Path(folder), redis, faults), result)
                result.flush()
            finally:
                os._exit(0)
        _, status = os.waitpid(child, 0)
        result.seek(0)
        return json.loads(result.read() or json.dumps({"failure": f"with a crash, status {status}"}))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.simulation", description=__doc__)
    parser.add_argument("--first", type=int, default=int.from_bytes(os.urandom(4)), help="by default random")
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--plant", choices=BUGS, help="a bug, which must make it fail")
    parser.add_argument("--fault", choices=FAULTS, action="append", default=[], help="that every run has")
    arguments, seen = parser.parse_args(), Counter()
    wanted = [FAULTS[name] for name in arguments.fault]
    if arguments.plant:
        wanted += BUGS[arguments.plant].faults
        BUGS[arguments.plant].plant()
    with tempfile.TemporaryDirectory() as folder, Redis(Path(folder)) as redis:
        for seed in range(arguments.first, arguments.first + arguments.seeds):
            result = _in_a_child(seed, redis, wanted)
            if result["failure"]:
                again = f"python -m tests.system.simulation --first {seed} --seeds 1"
                again += f" --plant {arguments.plant}" if arguments.plant else ""
                again += "".join(f" --fault {name}" for name in arguments.fault)
                sys.exit(f"seed {seed} failed {result['failure']}\nTo see it again: {again}")
            print(
                f"seed {seed} passed {result['steps']} steps, in the order {result['trace']:08x}", flush=True
            )
            seen += result["seen"]
    print(json.dumps(seen, sort_keys=True))


if __name__ == "__main__":
    main()
