"""Pure functions from what a cache is now to what happens next.

plan.py        the next step towards the wanted nodes
status.py      the status and conditions
diagnosis.py   why a node is not well
members.py     a node as the operator sees it
node_local.py  on which machines a NodeLocal cache needs nodes
"""
