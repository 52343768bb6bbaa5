"""`kvcairn demo`.

command.py     plays dialogues with and without the cache
dialogues.py   reads dialogue files
on_call.jsonl  the built-in dialogue
"""
