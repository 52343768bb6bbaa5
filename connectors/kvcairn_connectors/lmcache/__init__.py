"""kvcairn as an L2 tier of `lmcache server`; see docs/tasks/lmcache.md.

adapter.py   LMCache's L2 interface, over plain objects
settings.py  what `adapter_params` may hold
tasks.py     background tasks as LMCache wants them
"""

from kvcairn_connectors.lmcache.adapter import KvcairnAdapter

__all__ = ["KvcairnAdapter"]
