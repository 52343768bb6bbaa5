"""The commands that serve until they are stopped.

node.py       `node`: a cache node
serve.py      `serve`: the reference engine
route.py      `route`: one address in front of several engines
listening.py  where the last two listen
"""
