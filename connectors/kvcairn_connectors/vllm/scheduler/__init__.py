"""The connector's side in vLLM's scheduler.

scheduler.py   when a request is looked up, and at which lengths it is saved
prefetches.py  fetching ahead for requests in the queue
loads.py       from a waiting request to its load
costs.py       whether a load would be slower than computing
saves.py       saves under way
announcer.py   telling routers what the cache can resume
outcomes.py    what the cache did for each request
"""
