"""What is not known to be safe, each by its name. An engine or a request then falls back a level."""

import logging

log = logging.getLogger("vllm.kvcairn")  # vLLM's handlers are on its logger, SGLang's on the root.

EXACT, BLOCKS, PRIVATE, UNCACHED = ("exact", "blocks", "private", "uncached")
PAGES = "pages"  # SGLang's highest, as it keeps whole pages only.
RANKS_MISSING = "group", "not every rank has the connector: give every pod of the group the label"


class Gate(Exception):
    """A reason not to cache an engine or a request, or to cache it at a lower level."""

    def __init__(self, name: str, why: str, level: str = UNCACHED) -> None:
        super().__init__(name, why, level)  # So that it pickles.
        self.name, self.why, self.level = name, why, level

    def __str__(self) -> str:
        return f"{self.name}: {self.why}"


def as_gate(error: BaseException) -> Gate:
    if isinstance(error, Gate):
        return error
    log.error("kvcairn met an error that it does not expect", exc_info=error)
    return Gate("error", f"{type(error).__name__}: {error}")
