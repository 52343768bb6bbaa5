"""The engine's HTTP side.

server.py   uvicorn, with the limits that it lacks
api.py      the routes
bodies.py   OpenAI's request bodies
replies.py  OpenAI's response bodies
chat.py     from messages to a prompt
router.py   one address in front of several engines
limits.py   what a client may cost
"""
