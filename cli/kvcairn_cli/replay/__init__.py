"""`kvcairn replay`: what a cache of some size makes of a trace.

command.py  the command
traces.py   reads traces of several kinds
offline.py  plays one through a node's index
optimum.py  the hit rate of a cache that knows the future
live.py     plays one against a running cache
plot.py     draws hit rate against capacity
"""
