"""Working with Kubernetes.

api.py       the API, with plain dicts
catalog.py   the caches and tenants that exist
leader.py    leader election
replicas.py  the operator's own pods
queue.py     work by key
"""
