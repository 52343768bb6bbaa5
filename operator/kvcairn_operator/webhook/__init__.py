"""The admission webhook.

server.py       answers the API server
certificate.py  keeps its certificate
"""
