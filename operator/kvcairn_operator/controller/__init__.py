"""What the leading replica does.

reconcile.py    one pass over one CacheCluster
children.py     keeps the objects that belong to it
connections.py  keeps its connection Secrets
pool.py         carries out the plan for a StatefulSet
purge_rules.py  keeps its purge rules in the API server
calls.py        asks its nodes
engine_pods.py  says why a labelled pod is not cached
zones.py        tells pods their zone
resync.py       the periodic look at everything
metrics.py      the operator's metrics
"""
