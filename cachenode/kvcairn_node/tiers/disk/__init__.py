"""The disk tier. docs/internals/formats.md describes its files.

files.py         opening, reading, writing and recovering the files
headers.py       an entry's header
metadata_log.py  the log of spaces, purge rules and pins
"""
