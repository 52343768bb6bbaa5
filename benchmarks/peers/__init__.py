"""kvcairn beside other caches and the machine's limits.

__main__.py                the command
transfers.py               loads and stores of whole sequences
ranks.py                   four ranks over TCP
burst.py                   many restores at once
disk.py                    loads from the disk
chart.py                   a chart of saved figures
own_node.py                our nodes
others.py                  the other caches' servers
isolation.py               a network namespace for them
redis_client.py            Redis's clients, which like the next two run in client processes
mooncake_client.py         Mooncake Store's
lmcache_client.py          LMCache's
values.py                  a payload as a key-value store's values
mooncake-requirements.txt  the release of Mooncake that is installed
"""
