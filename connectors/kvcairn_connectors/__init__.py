"""What plugs the cache into other engines.

vllm/       the vLLM connector
plugin.py   the vLLM plug-in that adds it to an engine in a labelled pod
lmcache/    the cache as an L2 tier of LMCache
waiting.py  how long a scheduler may wait for lookups
"""
