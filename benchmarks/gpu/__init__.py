"""kvcairn on a GPU, with each figure beside its limit or its peer from the same run.

__main__.py        the command
transfers.py       loads and stores beside a pinned copy
step.py            a step beside transfers
graph.py           the same for a CUDA graph
serving.py         vLLM with kvcairn, with its own offloading and with neither
workloads.py       what those engines are asked
models.py          their models' shapes
engine.py          starting one, and talking to it
engine_process.py  what runs in it
rank.py            one rank and its node
blocks.py          a rank's paged memory
jobs.py            running a job in processes of its own
rows.py            the rows of the report
"""
