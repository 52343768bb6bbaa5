"""From vLLM's caches to a layout and its buffers.

layers.py      reads vLLM's cache specs and tensors
known.py       the layers that are known to be safe
orders.py      where each token lies within a block
round_trip.py  a rank's own check on an untested release
"""
