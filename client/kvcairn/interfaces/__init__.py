"""What kvcairn's other packages may use of the client.

Besides these they import only the public API, `model`, `protocol` and `util`.

engine.py  for the connectors and the reference engine
node.py    for a node, which is a client of its peers and of itself
admin.py   for the CLI and the operator
"""
