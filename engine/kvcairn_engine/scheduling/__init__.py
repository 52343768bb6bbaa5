"""Running requests.

scheduler.py    what runs next
generation.py   one request's tokens, caches and checkpoints
checkpoints.py  restoring from the cache, and storing in it
pool.py         recent checkpoints that stay on the device
"""
