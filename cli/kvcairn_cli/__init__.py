"""The `kvcairn` command."""
