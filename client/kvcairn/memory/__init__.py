"""An engine's memory, and where each stored slice lies in it. Nothing here does I/O.

shard.py      one rank's paged buffers, and its share of each page
forms.py      how one layer lies in a buffer
arrays.py     whole sequences in plain arrays
state.py      a checkpoint's named arrays
selection.py  what all of those give to a transfer: some slices of some entries
"""
