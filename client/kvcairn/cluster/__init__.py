"""The nodes as a client sees them.

prefetch.py      bringing a sequence near before it is loaded
lookup.py        from a search to the best lease
placement.py     which node gets a store
search.py        which nodes hold how much of a sequence
purging.py       purging every node
outcomes.py      reports of loads, requests and ended sessions, on their way to the nodes
cluster.py       the nodes behind some addresses, kept fresh by pings
peer.py          one node: its connections and its circuit breaker
widening.py      giving a connection a stripe, for large transfers
link_speed.py    whether a link is slow enough for compression
shared_arena.py  the host tier of a node on this host, mapped into this process
"""
