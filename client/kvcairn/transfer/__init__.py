"""The transfer engine. Every byte moves the same way:

    reserve or lease  ->  extent table  ->  a transport moves and checksums  ->  commit or release

write.py     `Write`, which holds a store open for its ranks
hit.py       `Hit`, which holds a lease
buffers.py   `Buffers`: one rank's loads and stores
pool.py      the threads that run those
queue.py     the queue in which stores of plain arrays wait
arrays.py    loads and stores of plain arrays
load.py      loading and verifying, for any memory
store.py     sending and committing, for any memory
transports/  what moves the bytes
"""
