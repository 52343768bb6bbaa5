"""A program: `ray_nodes.py RANKS DEVICE` fails if a rank could land on a node that lacks our package.

Such a rank would stop the whole engine. This has a process of its own, as vLLM starts Ray in its own way.
"""

import importlib.util
import sys

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

JOIN_SECONDS = 300  # vLLM would be waiting for these nodes too.
ANSWER_SECONDS = 60


def main(ranks: int, device: str) -> str | None:
    try:
        ray.init(address="auto", log_to_driver=False)
    except ConnectionError:
        return None  # vLLM starts one of its own, in this pod.
    if ray.cluster_resources().get(device, 0) < ranks:
        # The same demand as vLLM would make, which is what brings an autoscaler's nodes.
        group = ray.util.placement_group([{device: 1}] * ranks)
        has_come = group.wait(JOIN_SECONDS)
        ray.util.remove_placement_group(group)
        if not has_come:
            return f"Ray has no room for {ranks} ranks after {JOIN_SECONDS} s, so its nodes cannot be asked"
    has_package = ray.remote(num_cpus=0)(lambda: bool(importlib.util.find_spec("kvcairn_connectors")))
    answers = {
        has_package.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote(): node
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get(device)
    }
    found = ray.get(list(answers), timeout=ANSWER_SECONDS)
    if lacking := [
        node["NodeManagerHostname"] for node, has in zip(answers.values(), found, strict=True) if not has
    ]:
        return f"Ray's nodes {', '.join(lacking)} lack kvcairn: give every pod of the group the label"
    return None


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2]))
