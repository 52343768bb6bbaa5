"""A program: `ray_nodes.py RANKS` fails if a rank could land on a node of Ray's that lacks our package.

Such a rank would stop the whole engine. This has a process of its own, as vLLM starts Ray in its own way.
"""

import importlib.util
import sys
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

JOIN_SECONDS = 300  # vLLM would be waiting for these nodes too.
ANSWER_SECONDS = 60


def main(ranks: int) -> str | None:
    try:
        ray.init(address="auto", log_to_driver=False)
    except ConnectionError:
        return None  # vLLM starts one of its own, in this pod.
    deadline = time.monotonic() + JOIN_SECONDS
    while ray.cluster_resources().get("GPU", 0) < ranks:
        if time.monotonic() > deadline:
            return (
                f"Ray does not have its {ranks} GPUs after {JOIN_SECONDS} s, so their nodes cannot be asked"
            )
        time.sleep(1)
    has_package = ray.remote(num_cpus=0)(lambda: bool(importlib.util.find_spec("kvcairn_connectors")))
    answers = {
        has_package.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote(): node
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("GPU")
    }
    found = ray.get(list(answers), timeout=ANSWER_SECONDS)
    if lacking := [
        node["NodeManagerHostname"] for node, has in zip(answers.values(), found, strict=True) if not has
    ]:
        return f"Ray's nodes {', '.join(lacking)} lack kvcairn: give every pod of the group the label"
    return None


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
