"""What a cluster and its nodes cost as they grow.

__main__.py  lookups in a cluster, and during faults
growth.py    a node's cost as things are added to it
"""
