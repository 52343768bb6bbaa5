"""The parts of the threads that move entries between a node's own tiers.

context.py      what all those threads share
disk_reads.py   the threads that read the disks
disk_writes.py  the thread that saves and erases
"""
