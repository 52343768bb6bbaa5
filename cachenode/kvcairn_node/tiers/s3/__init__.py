"""The shared tier in an S3 bucket. docs/reference/s3.md has its format.

tier.py      `S3Tier`
reading.py   a sequence's bytes, by ranged GETs side by side
writing.py   a sequence's new entries, as segments
upkeep.py    following the bucket's segments, and removing some
rules.py     the purge rules in the bucket
catalog.py   what a node knows of the segments, and which go first
segments.py  how entries lie in an object
bucket.py    the requests, and whether S3 can be relied on now
client.py    botocore's client
"""
