"""What a pod with the label kvcairn.io/cache is given. Nothing in it needs the cache to exist."""

import copy
import re
from collections import Counter
from pathlib import PurePosixPath

from kvcairn_operator.builders.cache import Cache
from kvcairn_operator.builders.pods import from_field
from kvcairn_operator.inject import package
from kvcairn_operator.inject.containers import likely_engines
from kvcairn_operator.models import Object
from kvcairn_operator.names import CACHE_LABEL, DEFAULT_TENANT, DNS_LABEL, GROUP, TENANT_LABEL, Key
from kvcairn_operator.settings import Images

# Annotations that users may set,
CONTAINER = f"{GROUP}/container"
VLLM = f"{GROUP}/vllm"
SHARED_MEMORY = f"{GROUP}/shared-memory"
# and the one that the webhook sets.
SKIPPED = f"{GROUP}/skipped"

PLUG_IN = {"name": "KVCAIRN_VLLM", "value": "1"}

_CONNECTION, _SOCKETS = "kvcairn-connection", "kvcairn-sockets"
_MOUNTS = {
    _CONNECTION: "/var/run/kvcairn/connection",
    package.NAME: package.FOLDER,
    _SOCKETS: "/var/run/kvcairn/sockets",
}


class Skip(Exception):
    """The pod is left as it is. The message says why."""


def target_of(pod: Object, namespace: str) -> tuple[Key, str]:
    """Its cache and its tenant."""
    labels = pod["metadata"]["labels"]
    return Key.from_label(labels[CACHE_LABEL], namespace), labels.get(TENANT_LABEL, DEFAULT_TENANT)


def is_injected(pod: Object) -> bool:
    return any(volume["name"] == _CONNECTION for volume in pod["spec"].get("volumes", []))


def why_not_let_in(pod: Object, namespace: str, cache: Cache | None) -> str:
    key, name = target_of(pod, namespace)
    if not cache:
        return f"there is no CacheCluster {key}; the engine runs uncached until there is"
    if not (tenant := next((tenant for tenant in cache.tenants if tenant.name == name), None)):
        return f"the cache {key} has no tenant {name}"
    if namespace not in (key.namespace, *tenant.namespaces):
        owner = f"CacheCluster {key}" if name == DEFAULT_TENANT else f"CacheTenant {key.namespace}/{name}"
        return f"{namespace} is not among the engineNamespaces of the {owner}"
    return ""


def _engines(pod: Object) -> list[Object]:
    if not (named := pod["metadata"].get("annotations", {}).get(CONTAINER)):
        return likely_engines(pod)
    if found := [container for container in pod["spec"]["containers"] if container["name"] == named]:
        return found
    raise Skip(f"it has no container {named}, which {CONTAINER} names")


def _check_machine(spec: Object) -> None:
    selected = spec.get("nodeSelector", {})
    system = spec.get("os", {}).get("name") or selected.get("kubernetes.io/os", "linux")
    architecture = selected.get("kubernetes.io/arch", package.ARCHITECTURES[0])
    if system != "linux" or architecture not in package.ARCHITECTURES:
        raise Skip(f"our package is for Linux on {' and '.join(package.ARCHITECTURES)} only")


def _check_names(spec: Object) -> None:
    for things in (spec["volumes"], [*spec.get("initContainers", []), *spec["containers"]]):
        ((name, count),) = Counter(each["name"] for each in things).most_common(1)
        if count > 1:
            raise Skip(f"it uses the name {name}, which is ours")


def _is_in_the_way(pod: Object, mount: Object, path: str) -> bool:
    """Nothing can be mounted within a read-only volume, and ours are read-only too."""
    theirs, ours = (PurePosixPath(re.sub("^/var/run", "/run", each)) for each in (mount["mountPath"], path))
    volume: Object = next((each for each in pod["spec"]["volumes"] if each["name"] == mount["name"]), {})
    read_only = mount.get("readOnly") or volume.keys() & {"configMap", "secret", "projected", "downwardAPI"}
    return theirs.is_relative_to(ours) or bool(read_only and ours.is_relative_to(theirs))


def _mount(pod: Object, engines: list[Object], name: str, source: Object) -> None:
    pod["spec"].setdefault("volumes", []).append({"name": name} | source)
    for engine in engines:
        for mount in engine.setdefault("volumeMounts", []):
            if _is_in_the_way(pod, mount, _MOUNTS[name]):
                raise Skip(f"its volume at {mount['mountPath']} leaves no room for ours at {_MOUNTS[name]}")
        engine["volumeMounts"].append({"name": name, "mountPath": _MOUNTS[name], "readOnly": True})


def _set(engines: list[Object], *variables: Object) -> None:
    """Unless the pod sets them itself."""
    for engine in engines:
        own = {variable["name"] for variable in engine.setdefault("env", [])}
        engine["env"] += [variable for variable in variables if variable["name"] not in own]


def _connect(pod: Object, namespace: str, cache: Cache | None, images: Images, host_paths: bool) -> None:
    key, tenant = target_of(pod, namespace)
    if not all(re.fullmatch(DNS_LABEL, name) for name in (*key, tenant)):
        raise Skip(f"{CACHE_LABEL} must be NAME or NAME.NAMESPACE, and {TENANT_LABEL} a tenant's name")
    annotations, engines = pod["metadata"].get("annotations", {}), _engines(pod)
    # Optional, so that the pod starts without it. The kubelet adds the files when it comes.
    secret = {"secretName": key.connection_secret(namespace, tenant), "optional": True}
    _mount(pod, engines, _CONNECTION, {"secret": secret})
    _set(
        engines,
        {"name": "KVCAIRN_CACHE", "value": key.address},
        {"name": "KVCAIRN_CONNECTION_DIR", "value": _MOUNTS[_CONNECTION]},
        from_field("POD_NAME", "metadata.name"),
    )
    if cache and cache.node_local:
        _set(engines, from_field("KVCAIRN_ZONE", "spec.nodeName"))
        if host_paths and annotations.get(SHARED_MEMORY) != "false":
            sockets = {"path": key.socket_directory, "type": "DirectoryOrCreate"}
            _mount(pod, engines, _SOCKETS, {"hostPath": sockets})
            _set(engines, {"name": "KVCAIRN_SHARED_MEMORY_DIR", "value": _MOUNTS[_SOCKETS]})
    if annotations.get(VLLM) != "none":
        _check_machine(pod["spec"])
        _mount(pod, engines, package.NAME, {"emptyDir": {}})
        package.add_package(pod, engines, images)
        if annotations.get(VLLM) != "package":
            _set(engines, PLUG_IN)
    _check_names(pod["spec"])


def injected(
    pod: Object, namespace: str, cache: Cache | None, images: Images, host_paths: bool = True
) -> tuple[Object, str]:
    """The pod as it is to be, and a warning for whoever made it. `host_paths`: its namespace allows them."""
    if is_injected(pod):
        return pod, ""
    new = copy.deepcopy(pod)
    try:
        _connect(new, namespace, cache, images, host_paths)
    except Skip as why:
        new, warning = copy.deepcopy(pod), f"the pod runs without the cache: {why}"
        new["metadata"].setdefault("annotations", {})[SKIPPED] = warning
        return new, warning
    return new, why_not_let_in(pod, namespace, cache)
