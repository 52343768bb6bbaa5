"""Which tier holds each entry, and what keeps it there.

residency.py  the moves between host, disk and device, and eviction
states.py     the state machine of an entry
swaps.py      what goes to the device tier
outbox.py     what waits to go to the shared tier
pins.py       sequences that a tenant has pinned
copies.py     sequences that another node has too
churn.py      how fast engines are filling the node
"""
