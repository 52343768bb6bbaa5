"""Joining a pod to a cache's network for transfers, through Multus's annotation."""

import json

from kvcairn_operator.builders.cache import DesiredCache

NETWORKS = "k8s.v1.cni.cncf.io/networks"
INTERFACE = "kvcairn0"


def _is_json(text: str) -> bool:
    return any(mark in text for mark in '[{"')  # As Multus tells.


def _selections(text: str) -> list[dict[str, str]]:
    """The annotation's networks. It is JSON, or NAMESPACE/NAME@INTERFACE with commas between."""
    if not _is_json(text):
        parts = (each.strip().partition("@")[0].rpartition("/") for each in text.split(","))
        return [{"namespace": namespace, "name": name} for namespace, _, name in parts]
    listed = json.loads(text)
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise ValueError("it is no list of networks")
    return listed


def _network(cache: DesiredCache) -> tuple[str, str]:
    namespace, _, name = (cache.spec.transfer_network or "").rpartition("/")
    return namespace or cache.key.namespace, name


def has_joined(cache: DesiredCache, text: str, namespace: str) -> bool:
    """Whether a pod of that namespace has the network already. Raises ValueError."""
    return _network(cache) in [(n.get("namespace") or namespace, n.get("name")) for n in _selections(text)]


def joined(cache: DesiredCache, text: str) -> str:
    """The annotation with the network added, in the form that it has. Raises ValueError."""
    namespace, name = _network(cache)
    if _is_json(text):
        return json.dumps(
            [*_selections(text), {"namespace": namespace, "name": name, "interface": INTERFACE}]
        )
    return ",".join(filter(None, [text.strip(), f"{namespace}/{name}@{INTERFACE}"]))
