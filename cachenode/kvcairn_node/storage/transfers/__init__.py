"""The node's side of clients' loads and stores.

loans.py    whole sequences, kept in place for readers on this host
reading.py  any other read, a batch at a time
writing.py  room for writes
pending.py  a write whose bytes are still coming
ranges.py   the byte ranges that a client names
"""
