"""Models that need a GPU to run, whose caches are built as on an H100."""
