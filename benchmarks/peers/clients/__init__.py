"""The other caches' clients, which run in client processes.

others.py                  their servers, and the paths to time
redis_client.py            Redis's clients
mooncake_client.py         Mooncake Store's
lmcache_client.py          LMCache's
sglang_client.py           SGLang's HiCache, with Mooncake's back end or ours
values.py                  a payload as a key-value store's values
mooncake-requirements.txt  the release of Mooncake that is installed
"""
