"""Running a transformers model.

model.py      loading it, naming its weights, and one pass
snapshots.py  between its cache and what kvcairn stores
batches.py    several sequences' caches as one
drafts.py     speculative decoding
images.py     images in a prompt
sampling.py   from logits to a token
text.py       from tokens to text
seeded.py     real architectures with seeded weights
"""
