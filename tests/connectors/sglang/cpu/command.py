"""The `sglang` command, as a module that the host can run."""

from sglang.cli.main import main
from sglang.srt.mem_cache.cpp_utils import native_hash

native_hash._load_native_hash_module.cache_clear()  # As in a new pod.
main()
