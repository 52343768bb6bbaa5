"""kvcairn beside other caches and the machine's limits.

__main__.py   the command
transfers.py  loads and stores of whole sequences
ranks.py      four ranks over TCP
cpu_ranks.py  ranks with CPU buffers beside memcpy, with a command of its own
hicache.py    SGLang's HiCache with our back end and with Mooncake's, with a command of its own
burst.py      many restores at once
disk.py       loads from the disk
chart.py      a chart of saved figures
own_node.py   our nodes
isolation.py  a network namespace for the other caches' servers
clients/      the other caches' clients, and their servers
"""
