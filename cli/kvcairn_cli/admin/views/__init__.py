"""What several commands print, in words.

savings.py  what the cache saved
misses.py   misses by cause
spaces.py   spaces
"""
