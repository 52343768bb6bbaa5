"""What must no longer be served.

purges.py     purge and delete rules
retention.py  how long KV may be kept
"""
