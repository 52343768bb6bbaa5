"""SGLang's way into the cache; see docs/reference/sglang.md. Only the names of the two classes are public.

__main__.py   the self-check
storage.py    the HiCache storage back end, which moves pages of SGLang's host pool
linker.py     the linker, which moves pages of its GPU pool
client.py     one rank's connection, space and level
sequences.py  lookups, loads and stores, by SGLang's page hashes
adapters.py   naming LoRA adapters by their content
counts.py     counts for Prometheus
settings.py   what either class may be told
internals/    all that reaches into SGLang past those two interfaces
"""

from kvcairn_connectors.sglang.linker import KvcairnLinker
from kvcairn_connectors.sglang.storage import KvcairnStorage

__all__ = ["KvcairnLinker", "KvcairnStorage"]
