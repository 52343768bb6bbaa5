"""The index decides what is where. It does no I/O, takes no lock and reads no clock.

write.py     a store, from its first entry to its last
index.py     `Index`, which joins the parts below: matches, leases and purges
residency/   which tier holds each entry, and what leaves to make room
eviction/    the policies that rank entries
rules/       purges, deletes and retention times
leases.py    what keeps a sequence findable for its reader
losses.py    what has left and why, for explaining misses
records.py   an entry's description outside the tree
quotas/      what each tenant holds, and may hold
allocation/  a tier's space, cut into extents
tree.py      the prefix tree of pages and checkpoints
"""
