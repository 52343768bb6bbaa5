"""The shared tier in Redis, and the connection that the directory and the rules use too.

tier.py         `RedisTier`
shares.py       keeping each tenant to its share of Redis
ledger.py       the account of what each tenant holds there
entries.py      how an entry lies in Redis
packing.py      compressing it, on a slow link
link.py         the connection, with its circuit breaker
topology.py     a lone server, Sentinels or a Cluster
persistence.py  making a write outlast a restart
primary.py      one server that takes writes
clients.py      redis-py's clients, and their passwords
url.py          what `--redis` says
"""
