"""What a cache may answer: bytes that this tenant offered for these tokens in this space, and not purged."""

from collections import defaultdict

import kvcairn

PAGE_TOKENS, LAYERS, HEADS, HEAD_BYTES = 8, 2, 2, 80
MIXED, STRICT, HYBRID = SPACES = (
    kvcairn.Space("mixed@1", kvcairn.Layout(LAYERS, HEADS, HEAD_BYTES, "uint8"), PAGE_TOKENS),
    kvcairn.Space("strict@1", kvcairn.Layout(LAYERS, HEADS, HEAD_BYTES, "uint8"), PAGE_TOKENS, strict=True),
    kvcairn.Space("hybrid@1", kvcairn.Layout(LAYERS, HEADS, HEAD_BYTES, "uint8", True), PAGE_TOKENS),
)


def _pieces(space, tokens, kv, state):
    """Each page, and the checkpoint. In a strict space a piece includes all that came before it."""
    ends = [*range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS)]
    for end in ends + [len(tokens)] * bool(len(tokens) % PAGE_TOKENS):
        start = 0 if space.strict else (end - 1) // PAGE_TOKENS * PAGE_TOKENS
        yield tuple(tokens[:end]), kv[..., start:end, :].tobytes()
    if space.layout.recurrent:
        yield tuple(tokens), kv.tobytes() + b"".join(array.tobytes() for array in state.values()) + b"state"


class Model:
    def __init__(self):
        self._offered = defaultdict(set)
        self.stored = defaultdict(set)  # By model, what finished stores have offered.
        self.gone = frozenset()  # What a purge or a delete has confirmed to be gone.

    def offer(self, tenant, space, tokens, kv, state):
        for prefix, content in _pieces(space, tokens, kv, state):
            self._offered[tenant, space.digest, prefix].add(content)

    def finish(self, space, tokens, kv, state):
        self.stored[space.model].update(content for _, content in _pieces(space, tokens, kv, state))

    def check(self, tenant, space, tokens, kv, state, gone):
        """`gone` is as it was before the lookup."""
        for prefix, content in _pieces(space, tokens, kv, state):
            known = self._offered[tenant, space.digest, prefix]
            assert content in known, f"wrong bytes: {tenant} never stored these {len(prefix)} tokens so"
            assert content not in gone, f"it is back: {len(prefix)} purged tokens of {tenant}"
