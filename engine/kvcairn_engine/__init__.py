"""A reference engine for transformers models. It is private to kvcairn; run it with `kvcairn serve`.

http/        the OpenAI API, and the router
engine.py    a model, its cache, and the thread that runs requests
scheduling/  what runs next, and what is restored and stored
model/       running a transformers model
metrics.py   Prometheus metrics
roles.py     prefill, decode or both
errors.py    the engine's errors
"""
