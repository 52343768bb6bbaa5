"""What is stored, and under which names. Nothing here does I/O.

space.py        all that decides a sequence's KV besides its tokens
layout.py       a model's layers, and the shape of their KV
keys.py         from tokens to the keys of pages and checkpoints
page_format.py  the sizes of stored pages and checkpoints
signals.py      what an engine knows about a conversation's future
ticket.py       the name of an open hit or write, for other processes
identity.py     spaces and origins as nodes know them
hashing.py      every digest: keys, content hashes and versions
"""
