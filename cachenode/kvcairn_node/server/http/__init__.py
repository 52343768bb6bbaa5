"""The node's HTTP port.

routes.py  /metrics, /healthz, /readyz and the routes under /v1
ending.py  the answer to /v1/end
locate.py  the answer to /v1/locate
"""
