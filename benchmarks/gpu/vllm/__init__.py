"""vLLM with kvcairn, with its own offloading and with neither.

serving.py         the cases, and running one
workloads.py       what those engines are asked
models.py          their models' shapes
engine.py          starting one, and talking to it
engine_process.py  what runs in it
"""
