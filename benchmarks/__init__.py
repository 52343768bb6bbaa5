"""The benchmarks of docs/benchmarks.md. All but the last three run as `python -m benchmarks.NAME`.

gpu/             transfers and vLLM on a GPU
peers/           beside other caches
index.py         a node's index
cluster.py       lookups in a cluster, and during faults
growth.py        a node's cost as things are added to it
hits.py          hit rates of the eviction policies
layouts.py       gathers from paged buffers
ranks.py         ranks with CPU buffers
overlap.py       a restore beside a computation
replicas.py      conversations that change vLLM replica
engine.py        the reference engine with one client
scheduler.py     the reference engine with several
rig.py           real nodes and Redis, and faults for them
load.py          clients that verify what they load
certificates.py  TLS for nodes on loopback
"""
