"""Keeping a cache's connection Secrets.

The operator may not list Secrets, and no owner reference reaches into another namespace. So a ConfigMap in
its own namespace says where they are, and outlives the cache until they are gone.
"""

import contextlib
import json
from typing import Self

from kvcairn_operator.builders import secrets
from kvcairn_operator.builders.cache import Blocked, DesiredCache, digest
from kvcairn_operator.builders.certificates import Files
from kvcairn_operator.controller.children import Children
from kvcairn_operator.decisions.diagnosis import Cause
from kvcairn_operator.inject.pod import target_of
from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import CACHE_LABEL, CLUSTER_LABEL, HOME_LABEL, SECRETS_SEEN, Key
from kvcairn_operator.resources.settings import Settings

_Place = tuple[str, str]
Sent = dict[_Place, str]  # The digest of each Secret that was in order, the longest unread first.

_READ_AGAIN = 5  # Of those, in one pass. With no right to watch Secrets, only reading shows drift.


def caches_with_secrets(api: Api, settings: Settings) -> list[Key]:
    """The caches that have connection Secrets, also those that were deleted while there was no operator."""
    lists = api.each("ConfigMap", settings.namespace, f"{HOME_LABEL},{CLUSTER_LABEL}")
    return [
        Key(each["metadata"]["labels"][HOME_LABEL], each["metadata"]["labels"][CLUSTER_LABEL])
        for each in lists
    ]


def hasten(api: Api, pod: Object, seen: str) -> None:
    """A kubelet takes a minute to pass a changed Secret on, unless the pod changes too."""
    if pod["metadata"].get("annotations", {}).get(SECRETS_SEEN) != seen:
        with contextlib.suppress(ApiError):
            api.patch(pod, {"metadata": {"annotations": {SECRETS_SEEN: seen}}})


def _place(secret: Object) -> _Place:
    return secret["metadata"]["namespace"], secret["metadata"]["name"]


class Connections:
    """One cache's connection Secrets, in all namespaces."""

    def __init__(self, api: Api, settings: Settings, key: Key) -> None:
        self._api, self._settings, self._key = api, settings, key
        self._name = f"connections.{key.namespace}.{key.name}"
        self._list: Object | None = None
        self._listed = set[_Place]()

    def read(self) -> Self:
        """Read the list of the Secrets that have been written."""
        self._list = self._api.get("ConfigMap", self._settings.namespace, self._name)
        self._listed = set(map(tuple, json.loads(self._list["data"]["secrets"]) if self._list else ()))
        return self

    def keep(self, cache: DesiredCache, files: Files, sent: Sent) -> list[Cause]:
        """Write the Secrets, and return warnings.

        A namespace that cannot have its Secret is no reason to hold up the cache.
        """
        children, warnings, changed = Children(self._api, cache), list[Cause](), set[str]()
        wanted = {_place(secret): secret for secret in secrets.connection_secrets(cache, files)}
        self._write_list(self._listed | wanted.keys())
        self._remove_all_but(set(wanted))
        for place in {*list(sent)[:_READ_AGAIN], *(sent.keys() - wanted.keys())}:
            del sent[place]
        for (namespace, name), secret in wanted.items():
            if sent.get((namespace, name)) == (content := digest(secret)):
                continue
            sent.pop((namespace, name), None)
            try:
                if not self._settings.serves(namespace):
                    raise Blocked("", "it is not among the chart's watchNamespaces")
                self._api.apply(secret, live := children.read("Secret", name, namespace))
                changed |= {namespace} if live and live.get("data") != secret["data"] else set()
                sent[namespace, name] = content
            except (ApiError, Blocked) as error:
                if namespace == self._key.namespace or (
                    isinstance(error, ApiError) and error.code not in (403, 404)
                ):
                    raise
                warnings.append(("NamespaceNotServed", f"engines in {namespace} cannot be let in: {error}"))
        for namespace in changed:
            for pod in self._api.each("Pod", namespace, CACHE_LABEL):
                key, tenant = target_of(pod, namespace)
                own = wanted.get((namespace, key.connection_secret(namespace, tenant)))
                if key == self._key and own:
                    hasten(self._api, pod, digest(own["data"]))
        return warnings

    def remove(self) -> None:
        """Remove the Secrets of a cache that is gone.

        Those in its own namespace are left to their owner references.
        """
        self._listed = {place for place in self._listed if place[0] != self._key.namespace}
        self._remove_all_but(set())
        if self._list:
            self._api.delete(self._list)

    def _remove_all_but(self, wanted: set[_Place]) -> None:
        for namespace, name in self._listed - wanted:
            try:
                secret = self._api.get("Secret", namespace, name)
            except ApiError as error:
                if error.code != 403:  # A namespace that is deleted takes our Role along.
                    raise
                continue
            labels = secret["metadata"].get("labels", {}) if secret else {}
            if secret and Key(labels.get(HOME_LABEL, ""), labels.get(CLUSTER_LABEL, "")) == self._key:
                self._api.delete(secret)
        if wanted:
            self._write_list(wanted)

    def _write_list(self, places: set[_Place]) -> None:
        if places != self._listed:
            labels = self._key.labels("connection") | {HOME_LABEL: self._key.namespace}
            metadata = {"name": self._name, "namespace": self._settings.namespace, "labels": labels}
            wanted = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
            self._list = self._api.apply(wanted | {"data": {"secrets": json.dumps(sorted(places))}}, None)
            self._listed = places
