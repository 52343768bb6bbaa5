"""`kvcairn dashboard`.

command.py  the server on loopback
panels.py   from metrics to the points of the charts
page.html   the page
"""
