"""Joins the index, which decides, to the tiers, which hold bytes.

transfers/    room and bytes for clients' loads and stores
movers/       the parts of the threads between the tiers
shared_io.py  copies to the shared tier, and leases on it
export.py     whole sequences on their way out of the node
purging.py    applying purge rules, and keeping them on the disk
learning.py   keeping on the disk what eviction has learnt
expiry.py     removing what is past its retention time
contents.py   what the node holds, for `status` and `purge --dry-run`
storage.py    `Storage`, with the index's one lock
disk_io.py    the threads between host and disk
device_io.py  the threads between host and device
"""
