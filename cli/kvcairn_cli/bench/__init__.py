"""`kvcairn bench`, and the harness that it shares with the side-by-side benchmarks.

command.py      the command
nodes.py        the cache under test
cache.py        its stores and loads
limits.py       what the machine can do with no cache
records.py      the raw TLS stream among those limits
tuning.py       finding the fastest settings of a limit
rounds.py       interleaved rounds
client_pool.py  client processes that act together
worker.py       one of those processes
work.py         the bytes that are moved
"""
