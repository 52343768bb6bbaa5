"""One cache node: index, tiers and server. Private to kvcairn; run it with `kvcairn node`."""
