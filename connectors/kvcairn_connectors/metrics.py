"""The counters that a connector gives its engine: for each name, its help and its labels."""

METRICS = {
    "lookups": ("Lookups, by why the hit went no further.", ["reason"]),
    "asked_tokens": ("Tokens looked up beyond the engine's own hit.", []),
    "loaded_tokens": ("Tokens restored from the cache.", []),
    "loads": ("Hits that went beyond the engine's own, by what came of them.", ["result"]),
    "prefetches": ("Fetches ahead, for waiting requests and for next turns.", []),
    "saves": ("Saves, by what came of them.", ["result"]),
    "gated_requests": ("Requests that a gate held below the level exact.", ["gate"]),
    "load_bytes": ("Bytes loaded by all ranks.", []),
    "save_bytes": ("Bytes sent by all ranks.", []),
    "staged_bytes": ("Of both, those that the CPU copied as the arena was not registered with CUDA.", []),
    "load_seconds": ("Time that loads took, summed over the ranks.", []),
    "save_seconds": ("Time that saves took, summed over the ranks.", []),
}
