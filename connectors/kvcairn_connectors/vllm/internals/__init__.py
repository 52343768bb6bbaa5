"""The only part of the connector that reaches into vLLM, past its interface for connectors.

contract.py lists every name that it relies on.
"""
