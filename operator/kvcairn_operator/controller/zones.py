"""Tells engines and cache nodes their zone. A pod can read its annotations, but not its machine's labels."""

import contextlib

from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.kube.catalog import Catalog
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import CACHE_LABEL, CLUSTER_LABEL, NODE_SELECTOR, ZONE, Key
from kvcairn_operator.resources.settings import Settings

_MACHINES_ZONE = "topology.kubernetes.io/zone"


class Zones:
    """Annotates pods with the zones of their machines."""

    def __init__(self, api: Api, settings: Settings, catalog: Catalog) -> None:
        self._api, self._settings, self._catalog = api, settings, catalog
        self._told: set[str] = set()  # By uid. A machine stays in its zone.

    def _is_of_a_pool(self, pod: Object) -> bool:
        metadata = pod["metadata"]
        cache = self._catalog.get(Key(metadata["namespace"], metadata["labels"][CLUSTER_LABEL]))
        return bool(cache and not cache.node_local)

    def annotate_zones(self) -> None:
        engines, nodes = (
            self._api.each_in(self._settings.namespaces, "Pod", labels)
            for labels in (CACHE_LABEL, NODE_SELECTOR)
        )
        pods = {pod["metadata"]["uid"]: pod for pod in (*engines, *filter(self._is_of_a_pool, nodes))}
        self._told &= pods.keys()
        zones: dict[str, str | None] = {}
        for uid, pod in pods.items():
            if uid in self._told or not (name := pod["spec"].get("nodeName")):
                continue
            if name not in zones:
                machine = self._api.get("Node", "", name) or {"metadata": {}}
                zones[name] = machine["metadata"].get("labels", {}).get(_MACHINES_ZONE)
            with contextlib.suppress(ApiError):  # The next look tries again.
                if zones[name] and pod["metadata"].get("annotations", {}).get(ZONE) != zones[name]:
                    self._api.patch(pod, {"metadata": {"annotations": {ZONE: zones[name]}}})
                self._told.add(uid)
