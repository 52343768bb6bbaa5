"""Pure functions from a CacheCluster to the objects that it needs.

cache.py         a CacheCluster with its tenants
nodes.py         the workload and Services of its nodes
pods.py          a node's pod
templates.py     a user's podTemplate, laid over that
networks.py      joining a pod to the network for transfers
redis.py         the managed Redis
secrets.py       the Secrets of nodes and engines
overlap.py       changing a credential or TLS with no refusal
certificates.py  certificates that renew themselves
"""
