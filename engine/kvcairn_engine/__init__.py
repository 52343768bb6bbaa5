"""A serving engine for transformers models. Private to kvcairn; run it with `kvcairn serve`."""
