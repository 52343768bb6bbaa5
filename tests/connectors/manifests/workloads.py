"""The manifests, and the pods that their controllers would make."""

import copy
from pathlib import Path

import yaml

from tests.connectors.venvs import ROOT

_FILES = [*Path(__file__).parent.glob("*.yaml"), *ROOT.glob("examples/vllm*.yaml")]
_ALL = [each for file in _FILES for each in yaml.safe_load_all(file.read_text())]
CONFIG_MAPS = {each["metadata"]["name"]: each["data"] for each in _ALL if each["kind"] == "ConfigMap"}
WORKLOADS = {each["metadata"]["name"]: each for each in _ALL if each["kind"] not in ("ConfigMap", "Service")}


def _pod(template, name, labels=None, **variables):
    pod = copy.deepcopy(template)
    labels = pod.get("metadata", {}).get("labels", {}) | (labels or {})
    pod["metadata"] = pod.get("metadata", {}) | {"name": name, "namespace": "team", "labels": labels}
    for container in pod["spec"]["containers"]:
        container["env"] = [{"name": n, "value": v} for n, v in variables.items()] + container.get("env", [])
    return pod


def _leader_and_workers(name, group):
    for index in range(group["size"]):
        yield _pod(
            (index == 0 and group.get("leaderTemplate")) or group["workerTemplate"],
            f"{name}-{index}",
            {"leaderworkerset.sigs.k8s.io/worker-index": str(index)},
            LWS_LEADER_ADDRESS="127.0.0.1",
            LWS_GROUP_SIZE=str(group["size"]),
            LWS_WORKER_INDEX=str(index),
        )


def _ray_cluster(name, cluster):
    for role, group, flags in [
        ("head", cluster["headGroupSpec"], "--head"),
        ("worker", cluster["workerGroupSpecs"][0], "--address=head:6379 --block"),
    ]:
        labels = {"ray.io/cluster": name, "ray.io/node-type": role}
        yield _pod(
            group["template"], f"{name}-{role}", labels, KUBERAY_GEN_RAY_START_CMD=f"ray start {flags}"
        )


def pods_of(name):
    """One replica. The leader comes first."""
    spec = WORKLOADS[name]["spec"]
    match WORKLOADS[name]["kind"]:
        case "Deployment":
            return [_pod(spec["template"], name)]
        case "LeaderWorkerSet":
            return list(_leader_and_workers(name, spec["leaderWorkerTemplate"]))
        case "RayCluster":
            return list(_ray_cluster(name, spec))
        case "RayClusterFleet":
            return list(_ray_cluster(name, spec["template"]["spec"]))
        case "StormService":
            return [_pod(role["template"], name) for role in spec["template"]["spec"]["roles"]]
