"""vLLM with kvcairn, with its own offloading and with neither.

serving.py         the cases, and running one
workloads.py       what those engines are asked
traffic.py         vLLM's own benchmark and agents' traces, over HTTP
servers.py         the `vllm serve` replicas for those
models.py          their models' shapes
engine.py          starting one, and talking to it
engine_process.py  what runs in it
"""
