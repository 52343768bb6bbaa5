"""How clients reach a node.

session.py    one connection: the handshake, and each request's handler
requests/     those handlers
http/         metrics, probes and the route for routers
caller.py     the client, as a handler sees it
state.py      the node's state, for `status` and as gauges
services.py   the node's parts, as a handler sees them
sharing.py    the ways to its bytes besides a client's connection
listener.py   a listening socket and its threads
admission.py  limits on connections and requests
tenants.py    whose each credential is
tls.py        the node's certificate
"""
