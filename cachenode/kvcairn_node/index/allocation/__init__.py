"""A tier's space, and where an entry's bytes lie in it.

extents.py     the allocator of extents
disk_space.py  the disks' extents together with their header slots
ranges.py      parts of an entry, as ranges of its bytes
"""
