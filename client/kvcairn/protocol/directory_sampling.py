"""Which of a sequence's pages the directory lists, and which a lookup asks it about.

A lookup does not know where the stored sequence ends. It asks about its last 32 pages, then about every 4th
of its last 128, every 16th of its last 512, and so on; and a writer lists its end rounded down to each of
those steps. So they meet within about an eighth of the pages that the lookup must compute anyway. Both also
use the powers of two, where prompts meet that share only a start.
"""

_SAMPLES = 32
_COARSER = 4


def _doublings(pages: int) -> set[int]:
    return {1 << power for power in range(pages.bit_length())}


def _steps(pages: int) -> list[int]:
    return [_COARSER**power for power in range(pages.bit_length()) if _COARSER**power <= pages]


def pages_to_list(pages: int) -> list[int]:
    """The page depths at which a sequence is listed.

    Deepest first. Depth 0 is the space, on which only a sequence with no whole page is listed.
    """
    return sorted(
        {pages} | _doublings(pages) | {pages // step * step for step in _steps(pages)}, reverse=True
    )


def pages_to_ask(pages: int) -> list[int]:
    """The page depths that a lookup asks about, deepest first."""
    depths = {0} | _doublings(pages)
    for step in _steps(pages):
        depths.update(range(pages // step * step, 0, -step)[:_SAMPLES])
    return sorted(depths, reverse=True)
