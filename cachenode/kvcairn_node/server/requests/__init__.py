"""A handler for each request of the protocol. session.py has the table of them.

finding.py      lookups and leases
loading.py      loads
storing.py      opening and finishing a store
parts.py        taking in a store's bytes
widening.py     stripes for large transfers
prefetching.py  bringing sequences near
outcomes.py     clients' reports
objects.py      finding and deleting plain objects
pinning.py      pins, and the end of a session
peers.py        what nodes ask of one another
admin.py        what administrators ask
"""
