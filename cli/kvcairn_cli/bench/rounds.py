"""Interleaved rounds, so that a machine's changing speed hits every path alike."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvcairn_cli.bench.client_pool import Team
from kvcairn_cli.bench.worker import Span
from kvcairn_cli.common.options import Failure


@dataclass
class Path:
    """One thing that is measured.

    Only `run` is timed. Of several paths with one name, the fastest is reported, with its `setting`.
    """

    name: str
    size: int
    run: Callable[[], list[Span]]
    before: Callable[[], object] = lambda: None
    after: Callable[[], object] = lambda: None
    setting: str = ""
    alias: str = ""  # Under this name it is reported even if it is not the fastest.
    limit: str = ""  # The path that it is to be compared with.
    seconds: list[float] = field(default_factory=list)  # From the first start to the last end, in each round.
    first_seconds: list[float] = field(default_factory=list)  # To the first end.

    def once(self) -> tuple[float, float]:
        try:
            self.before()
            starts, ends = zip(*self.run(), strict=True)
            self.after()
        except Failure as error:
            raise Failure(f"{self.name}: {error}") from error
        return min(ends) - min(starts), max(ends) - min(starts)

    @property
    def speeds(self) -> list[float]:
        return [self.size / seconds / 1e9 for seconds in self.seconds]

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)


# Paths that must keep their order, such as a store and the loads of what it stored.
Group = list[Path]


def load_path(name: str, team: Team, limit: str = "") -> Path:
    """A path that loads into a wiped buffer. No client checks its bytes before all have finished."""
    size = team.pool.count * team.pool.size
    return Path(
        name,
        size,
        lambda: team.timed("load"),
        lambda: team.call("wipe"),
        lambda: team.call("check"),
        limit=limit,
    )


def store_path(name: str, team: Team, forget: Callable[[], object], limit: str = "") -> Path:
    """A path that stores a new sequence, whose bytes the next load checks. `forget` makes room for it."""

    def before() -> None:
        forget()
        team.call("renew")

    return Path(name, team.pool.count * team.pool.size, lambda: team.timed("store"), before, limit=limit)


def measure(groups: Sequence[Group], rounds: int) -> dict[str, Path]:
    """Time all paths in interleaved rounds.

    One more round comes first and is not counted: it opens connections and touches memory.
    """
    shuffler = random.Random(0)
    for number in range(rounds + 1):
        for group in shuffler.sample(groups, len(groups)):
            for path in group:
                first, last = path.once()
                if number:
                    path.first_seconds.append(first)
                    path.seconds.append(last)
    best: dict[str, Path] = {}
    for group in groups:
        for path in group:
            for name in filter(None, (path.name, path.alias)):
                if name not in best or path.speed > best[name].speed:
                    best[name] = path
    return best


def figures(paths: dict[str, Path]) -> dict[str, Any]:
    def each(figure: Callable[[Path], object]) -> dict[str, object]:
        return {name: value for name, path in paths.items() if (value := figure(path))}

    return {
        "gb_per_s": each(lambda path: path.speed),
        "spread": each(lambda path: [min(path.speeds), max(path.speeds)]),
        "first_done_ms": each(lambda path: 1000 * statistics.median(path.first_seconds)),
        "last_done_ms": each(lambda path: 1000 * statistics.median(path.seconds)),
        "limits": each(lambda path: path.limit),
        "settings": each(lambda path: path.setting),
    }


def table(paths: dict[str, Path]) -> str:
    width = max(map(len, paths))
    lines = [f"  {'':{width}}   GB/s  {'range':13} {'ms':>7}"]
    for name, path in paths.items():
        spread = f"{min(path.speeds):.2f}-{max(path.speeds):.2f}"
        share = f"{path.speed / paths[path.limit].speed:4.0%} of {path.limit}" if path.limit else ""
        figure = f"{path.speed:6.2f}  {spread:13} {1000 * statistics.median(path.seconds):7.1f}"
        lines.append("  ".join(filter(None, [f"  {name:{width}} {figure}", share, path.setting])))
    return "\n".join(lines)
