"""What a cluster and its nodes cost as they grow.

__main__.py  lookups in a cluster, and during faults
link.py      transfers over a link with a rate, a delay and loss
growth.py    a node's cost as things are added to it
"""
