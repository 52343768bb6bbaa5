"""Which entry goes first.

policy.py         the two policies, learned and LRU
turns.py          conversations as the learned policy follows them
hazard.py         its model of how soon something is used again
finishes.py       the traits of a turn whose engine said how it finished
sessions.py       where each session's sequences end
conversations.py  hits by conversation, and the checkpoints of old turns
victims.py        the candidates for eviction, in a policy's order
sizing.py         what the hit rate would be at other capacities
"""
