"""The only part of the connector that reaches into vLLM, past its interface for connectors.

contract.py  every name of vLLM's that is relied on
startup/     adding the connector to an engine
layout/      from vLLM's caches to a layout and its buffers
config.py    what of vLLM's configuration decides the KV
requests.py  what of a request does
tables.py    which of a request's blocks hold which tokens
pool.py      vLLM's pool of blocks
drafts.py    a recurrent state after speculative decoding
events.py    KV events for routers
hooks.py     the methods of vLLM's that are wrapped
"""
