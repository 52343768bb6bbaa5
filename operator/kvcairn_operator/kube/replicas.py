"""The operator's own pods.

The API server does not call a webhook again if the replica that it chose has just died. So the replicas are
put in two groups, each with a Service, and the chart has it try those next: one has no dead replica.
"""

import itertools

from kvcairn_operator.kube.api import Api
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import GROUP
from kvcairn_operator.resources.settings import Settings

_WEBHOOK_GROUP = f"{GROUP}/webhook-group"
_LEASE = f"{GROUP}/lease"  # The chart's annotation on a pod that takes part in the election.


class Replicas:
    """The operator's own pods."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api, self._settings = api, settings

    def _pods(self) -> list[Object]:
        pods = self._api.each("Pod", self._settings.namespace, self._settings.selector)
        return [pod for pod in pods if pod["status"].get("phase") not in ("Succeeded", "Failed")]

    def may_lead(self) -> bool:
        """Whether this pod may lead.

        It may not if it is to stop, nor beside an older operator, which knows of no Lease.
        """
        pods = [pod["metadata"] for pod in self._pods()]
        is_stopping = any(pod["name"] == self._settings.pod and "deletionTimestamp" in pod for pod in pods)
        return not is_stopping and all(_LEASE in pod.get("annotations", {}) for pod in pods)

    def keep_webhook_groups(self) -> None:
        pods = [pod for pod in self._pods() if "deletionTimestamp" not in pod["metadata"]]
        pods.sort(key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]))
        for pod, group in zip(pods, itertools.cycle("ab")):
            if pod["metadata"]["labels"].get(_WEBHOOK_GROUP) != group:
                self._api.patch(pod, {"metadata": {"labels": {_WEBHOOK_GROUP: group}}})
