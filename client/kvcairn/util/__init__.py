"""Small helpers that know nothing of the cache.

address.py       host and port as people type them
counters.py      named counts
files.py         secrets that change on disk
fork.py          what a forked child may not use
latest.py        a bounded table
prefill_rate.py  an engine's measured speed of prefill
release.py       the package's version
sizes.py         sizes and durations as people type them
tensors.py       numpy arrays and torch tensors as plain memory
threads.py       calls in a pool that may have been shut down
weights.py       naming weights by their content
"""
