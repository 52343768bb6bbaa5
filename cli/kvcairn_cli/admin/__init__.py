"""The commands for the people who run a cache.

status.py   `status`: what it saved, and what it holds
top.py      `top`: the same, live
explain.py  `explain`: why a request hit or missed
doctor.py   `doctor`: what is set up wrongly
drain.py    `drain`: a node hands over its sequences
purge.py    `purge`: removing KV for good
record.py   `record`: a trace of lookups and stores
views/      what several of those print
remote.py   a cache as an administrator reaches it
tunnels.py  the way to its nodes from outside Kubernetes
"""
