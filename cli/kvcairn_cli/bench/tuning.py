"""Finding the settings at which a limit, or another cache, is fastest on this machine."""

import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kvcairn.util.sizes import format_size
from kvcairn_cli.bench.client_pool import Team
from kvcairn_cli.bench.rounds import Group
from kvcairn_cli.bench.worker import Setting

TRIAL_BYTES = 192 << 20  # Of all clients together.
TRIALS = 2
CORES = len(os.sched_getaffinity(0))


def parallel_counts(clients: int) -> list[int]:
    """How many streams or threads each client may try: more than one only while there are cores for them."""
    return [count for count in (1, 2, 4, 8) if count == 1 or count * clients <= CORES]


def _describe(setting: Setting) -> str:
    return " ".join(f"{name}={format_size(n) if n >= 1024 else n}" for name, n in setting.items())


def tuned(
    team: Team, options: Mapping[str, Sequence[int]], paths: Callable[[], Group], finalists: int = 1
) -> list[Group]:
    """`paths` at the fastest settings for the clients' `configure`, found by varying one option at a time."""

    def at(setting: Setting) -> Group:
        group = paths()
        prepare = group[0].before
        group[0].before = lambda: (team.call("configure", setting), prepare())
        for path in group:
            path.setting = _describe(setting)
        return group

    def seconds(setting: Setting) -> list[float]:
        """Of each path at its best, since a disturbance only ever slows one down."""
        trials = [[path.once()[1] for path in at(setting)] for _ in range(TRIALS)]
        return list(map(min, zip(*trials, strict=True)))

    team.call("shorten", max(1, TRIAL_BYTES // team.pool.count >> 20) << 20)
    first = {name: values[0] for name, values in options.items()}
    tried, times = [first], [seconds(first)]
    for name, values in options.items():
        best = tried[np.sum(times, axis=1).argmin()]
        for value in values[1:]:
            tried.append(best | {name: value})
            times.append(seconds(tried[-1]))
    team.call("shorten", team.pool.size)
    # What is best for a store need not be best for a load, so each path has its own finalists.
    return [at(tried[number]) for number in np.unique(np.argsort(times, axis=0)[:finalists])]
