"""The commands that serve until they are stopped.

node.py        `node`: a cache node
s3_options.py  what its flags say of its S3 tier
serve.py       `serve`: the reference engine
route.py       `route`: one address in front of several engines
listening.py   where the last two listen
"""
