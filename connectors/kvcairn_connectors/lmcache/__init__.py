"""kvcairn as an L2 tier of `lmcache server`. docs/lmcache.md is the manual."""

from kvcairn_connectors.lmcache.adapter import KvcairnAdapter

__all__ = ["KvcairnAdapter"]
