"""Stands in for `vllm`, `python3` and `ray` in a container. Python has started as it would there, and has run
any sitecustomize. The rest happens in a child of host.py, which has vLLM imported already."""

import os
import sys
from multiprocessing.connection import Client

if sys.argv[1:] == ["ray", "status"]:
    print("node_1\nnode_2")
else:
    with Client(os.environ["TEST_HOST"]) as host:
        host.send((sys.argv[1:], dict(os.environ), sys.path[1:], os.getcwd()))
        sys.exit(host.recv())
