"""A node among its peers.

handover.py        saving its sequences before it stops
balancing.py       evening out after nodes have come or gone
quotas.py          quotas for the whole cache
sending.py         sending a sequence to a peer
neighbours.py      what it knows of its peers' room
departures.py      tenants that leave and come back
redis_services.py  the two below, and their repair after Redis loses data
directory.py       which nodes hold which keys, in Redis
shared_rules.py    purge rules in Redis
"""
