"""What a node shows of itself.

metrics.py   its Prometheus counters
savings.py   what it has saved engines
refusals.py  the limits that it has met
engines.py   the engines that are connected
lookups.py   recent lookups, for `kvcairn explain`
misses.py    the cause of each miss
recorder.py  lookups and stores, for `kvcairn record`
probes.py    liveness and readiness checks
"""
