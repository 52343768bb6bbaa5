import os

collect_ignore_glob = [] if os.environ.get("KVCAIRN_TEST_GPU") else ["test_*.py"]
