"""Laying a user's podTemplate over a pod of ours."""

from kvcairn_operator.resources.models import Object, PodTemplate

_ADDED_TO_THE_CONTAINER = ("args", "env", "envFrom", "volumeMounts")
_ADDED_TO_THE_POD = ("containers", "initContainers", "volumes")


def _resources(derived: Object, given: Object) -> Object:
    """The container's resources.

    Memory that is given as a request or as a limit stands for both. A limit is also a request.
    """
    requests, limits = given["requests"], given["limits"]
    memory = {"memory": size} if (size := requests.get("memory") or limits.get("memory")) else {}
    own = {
        kind: {name: amount for name, amount in amounts.items() if name not in limits} | memory
        for kind, amounts in derived.items()
    }
    return given | {"requests": own["requests"] | requests, "limits": own["limits"] | limits}


def laid_over(template: Object, user: PodTemplate) -> Object:
    """The pod template with the user's laid over it.

    Lists are added to, and any other field replaces ours. The first container is ours.
    """
    given, pod, metadata = user.dump(), dict(template["spec"]), template["metadata"]
    own = pod["containers"][0] | {
        "resources": _resources(pod["containers"][0]["resources"], given.pop("resources"))
    }
    for name in _ADDED_TO_THE_CONTAINER:
        if more := given.pop(name):
            kept = [item for item in own.get(name, []) if name != "env" or item["name"] not in _names(more)]
            own[name] = kept + more
    pod["containers"] = [own]
    for name in _ADDED_TO_THE_POD:
        if more := given.pop(name):
            pod[name] = pod.get(name, []) + more
    keys = [toleration.get("key") for toleration in given["tolerations"]]
    pod["tolerations"] = [each for each in pod["tolerations"] if each["key"] not in keys] + given.pop(
        "tolerations"
    )
    pull_secrets = (*pod["imagePullSecrets"], *given.pop("imagePullSecrets"))
    pod["imagePullSecrets"] = list({secret.get("name"): secret for secret in pull_secrets}.values())
    if given.get("hostNetwork"):
        pod["dnsPolicy"] = "ClusterFirstWithHostNet"  # Or it would not find its peers.
    metadata = {part: given.pop(part) | metadata[part] for part in ("labels", "annotations")}
    return {
        "metadata": metadata,
        "spec": pod | {name: value for name, value in given.items() if value is not None},
    }


def _names(items: list[Object]) -> list[object]:
    return [item.get("name") for item in items]
