"""What clients and nodes say to each other, and how. docs/internals/formats.md shows the exchanges.

dialer.py              opening a connection: TLS and the handshake
channel.py             framed messages and bulk bytes on one connection
compression.py         lossless compression of stored bytes, for tiers and slow links
messages.py            the messages of lookups, loads and stores
admin_messages.py      those of administrators
peer_messages.py       those with which nodes share their room
watch_messages.py      those with which a client watches what it has stored
session_messages.py    those that end a conversation
savings.py             what the cache saved, as nodes report it
misses.py              the cause of a miss, from the nodes' answers
directory_sampling.py  which pages nodes list in the directory, and which clients ask about
"""
