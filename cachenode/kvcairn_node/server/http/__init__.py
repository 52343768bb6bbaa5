"""The node's HTTP port.

routes.py  /metrics, /healthz, /readyz and /v1/locate
locate.py  the answer to /v1/locate
"""
