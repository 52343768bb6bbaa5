"""What the commands share.

options.py     common flags, and the error that ends a command
output.py      tables and JSON
json_files.py  reading files of JSON values
signals.py     Ctrl-C and SIGTERM
processes.py   nodes and engines as child processes
timing.py      a timed request to an engine
imports.py     importing quickly
"""
