"""What plugs the cache into other engines.

vllm/           the vLLM connector
sglang/         the SGLang connector
lmcache/        the cache as an L2 tier of LMCache
plugin.py       the plug-ins that add a connector to an engine in a labelled pod
annotations.py  the settings that such a pod gives its connector
gates.py        what is not known to be safe, and so is not cached
weights.py      naming a model's weights
metrics.py      the counters that a connector gives its engine
replies.py      comparing replies, for the self-checks
waiting.py      how long a scheduler may wait for lookups
"""
