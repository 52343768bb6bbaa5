"""What a NodeLocal cache needs in order to have a node on each machine of its engines."""

from kvcairn_operator.resources.models import Object

# A DaemonSet tolerates Kubernetes' own as far as it should, and the others mark a machine that is going away.
_PASSING = ("node.kubernetes.io/", "karpenter.sh/", "ToBeDeletedByClusterAutoscaler")


def _tolerates(toleration: Object, taint: Object) -> bool:
    return (
        toleration.get("effect") in (None, "", taint["effect"])
        and toleration.get("key") in (None, "", taint["key"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )


def needed_tolerations(engine: Object, machine: Object) -> list[Object]:
    """The tolerations that a node needs beside this engine.

    They follow the machine's taints, so that the many ways to write one come to the same.
    """
    return [
        {"key": taint["key"], "operator": "Exists", "effect": taint["effect"]}
        for taint in machine.get("spec", {}).get("taints", [])
        if taint["effect"] != "PreferNoSchedule"
        and not taint["key"].startswith(_PASSING)
        and any(_tolerates(toleration, taint) for toleration in engine["spec"].get("tolerations", []))
    ]
