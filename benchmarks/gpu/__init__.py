"""kvcairn on a GPU, with each figure beside its limit or its peer from the same run.

__main__.py   the command
transfers.py  loads and stores beside their limits
limits.py     a pinned copy, and raw streams
step.py       a step beside transfers
graph.py      the same for a CUDA graph
vllm/         vLLM with kvcairn, with its own offloading and with neither
rank.py       one rank and its node
blocks.py     a rank's paged memory
jobs.py       running a job in processes of its own
rows.py       the rows of the report
"""
