"""One cache node. It is private to kvcairn; run it with `kvcairn node`.

Each part imports only those after it.

node.py         builds a node from its settings, and stops it
maintenance.py  its periodic work
server/         listeners, sessions, and a handler for each request
cluster/        the node among its peers: directory, hand-over, rebalancing
storage/        joins the index to the tiers, and moves entries between them
tiers/          device, host, disk and shared tiers, which hold the bytes
observe/        metrics, probes, and what `explain` and `record` read
index/          decides what is where, with no I/O
config.py       the settings
"""
