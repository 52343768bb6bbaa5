"""What the cache has lately saved its engines."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

WINDOW_MINUTES = 15


class Mean(msgspec.Struct):
    """A running mean."""

    total: float = 0.0
    count: int = 0

    def add(self, total: float, count: int = 1) -> None:
        self.total += total
        self.count += count

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


class Savings(msgspec.Struct, omit_defaults=True):
    """What the cache saved for one tenant and model, or with neither for all."""

    tenant: str = ""
    model: str = ""
    prompt_tokens: int = 0
    loaded_tokens: int = 0  # Verified on all ranks, and beyond the engine's own hit.
    gpu_seconds: float = 0.0  # Only for loads that their engine had a measured rate for.
    # Seconds to the first token, of requests that loaded something and of those that were mostly computed.
    with_hit: Mean = msgspec.field(default_factory=Mean)
    without_hit: Mean = msgspec.field(default_factory=Mean)
    misses: dict[str, int] = {}  # By cause.

    @property
    def first_token_hit(self) -> float | None:
        return self.with_hit.value

    @property
    def first_token_miss(self) -> float | None:
        return self.without_hit.value

    def add(self, other: "Savings") -> None:
        self.prompt_tokens += other.prompt_tokens
        self.loaded_tokens += other.loaded_tokens
        self.gpu_seconds += other.gpu_seconds
        self.with_hit.add(other.with_hit.total, other.with_hit.count)
        self.without_hit.add(other.without_hit.total, other.without_hit.count)
        for cause, count in other.misses.items():
            self.misses[cause] = self.misses.get(cause, 0) + count


def merged(parts: Iterable[Savings]) -> list[Savings]:
    """These savings, added up for each tenant and model."""
    sums = defaultdict[tuple[str, str], Savings](Savings)
    for part in parts:
        sums[part.tenant, part.model].add(part)
    return [msgspec.structs.replace(sums[key], tenant=key[0], model=key[1]) for key in sorted(sums)]
