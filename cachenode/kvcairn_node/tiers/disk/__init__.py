"""The disk tier. docs/internals/formats.md describes its files.

files.py         `Disk`: all of a node's disks as one tier, and its recovery
volume.py        the files on one of those disks
members.py       which disks belong together
headers.py       an entry's header
metadata_log.py  the log of spaces, purge rules and pins
packing.py       compressed entries, to and from memory that direct I/O takes
gauge.py         whether compression would slow loads down
crew.py          the threads that keep several writes in flight
"""
