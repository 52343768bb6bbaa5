"""Which tier holds each entry, and what keeps it there.

residency.py  where each entry is, and whether it may leave
states.py     the state machine of an entry
budgets.py    what a tenant gives up to stay within its budgets
room.py       room in the host tier, and what leaves it
saves.py      places on the disk, and what leaves it
swaps.py      what goes to the device tier
outbox.py     what waits to go to the shared tier
pins.py       sequences that a tenant has pinned
copies.py     sequences that another node has too
churn.py      how fast engines are filling the node
"""
