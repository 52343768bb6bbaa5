"""Adding the connector to an engine that was started without one.

adding.py     changes vLLM's configuration
ray_nodes.py  checks that every Ray node has this package
"""
