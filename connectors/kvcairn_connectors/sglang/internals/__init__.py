"""All that depends on names that SGLang may change in any release.

config.py  what of its configuration decides the KV, and what is gated
pools.py   where the pages and the states lie in its pools
hooks.py   what its interfaces do not tell a back end
adding.py  giving an engine in a labelled pod its flags
"""
