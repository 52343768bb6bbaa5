"""Which tier holds each entry, and what keeps it there.

residency.py  where each entry is, and room in the host tier
states.py     the state machine of an entry
budgets.py    what a tenant gives up to stay within its budgets
saves.py      places on the disk, and what leaves it
swaps.py      what goes to the device tier
outbox.py     what waits to go to the shared tier
pins.py       sequences that a tenant has pinned
copies.py     sequences that another node has too
churn.py      how fast engines are filling the node
"""
