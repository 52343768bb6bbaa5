"""The benchmarks of docs/benchmarks.md. All but the last run as `python -m benchmarks.NAME`.

gpu/          transfers and vLLM on a GPU
peers/        beside other caches
cluster/      lookups in a cluster, and during faults
index.py      a node's index
hits.py       hit rates of the eviction policies
layouts.py    gathers from paged buffers
overlap.py    a restore beside a computation
replicas.py   conversations that change vLLM replica
engine.py     the reference engine with one client
scheduler.py  the reference engine with several
rig/          real nodes, Redis, clients and faults, for these and the tests
"""
