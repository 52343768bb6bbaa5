"""What a pod with the label kvcairn.io/cache is given. Nothing in it needs the cache to exist."""

import contextlib
import copy
import json
import re
from collections import Counter
from pathlib import PurePosixPath

from kvcairn_operator.builders import networks
from kvcairn_operator.builders.cache import DesiredCache
from kvcairn_operator.builders.pods import from_field
from kvcairn_operator.inject import package
from kvcairn_operator.inject.containers import likely_engines
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import (
    CACHE_LABEL,
    DEFAULT_TENANT,
    DNS_LABEL,
    GROUP,
    NAMESPACE_LABEL,
    TENANT_LABEL,
    ZONE,
    Key,
)
from kvcairn_operator.resources.settings import Images

# Annotations that users may set,
CONTAINER = f"{GROUP}/container"
VLLM = f"{GROUP}/vllm"
SHARED_MEMORY = f"{GROUP}/shared-memory"
TRANSFER_NETWORK = f"{GROUP}/transfer-network"
SETTING = f"connector.{GROUP}/"  # Before the name of a connector's setting.
# and those that the webhook sets.
INJECTED = f"{GROUP}/injected"
SKIPPED = f"{GROUP}/skipped"

# Each engine reads its own, since an image does not say which it has.
PLUG_INS = [{"name": name, "value": "1"} for name in ("KVCAIRN_VLLM", "KVCAIRN_SGLANG")]

_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
_CONNECTION, _SOCKETS, _ZONE = "kvcairn-connection", "kvcairn-sockets", "kvcairn-zone"
_MOUNTS = {
    _CONNECTION: "/var/run/kvcairn/connection",
    package.NAME: package.FOLDER,
    _SOCKETS: "/var/run/kvcairn/sockets",
    _ZONE: "/var/run/kvcairn/machine",
}


class Skip(Exception):
    """The pod is left as it is. The message says why."""


def target_of(pod: Object, namespace: str) -> tuple[Key, str]:
    """Its cache and its tenant."""
    labels = pod["metadata"]["labels"]
    key = Key.from_label(labels[CACHE_LABEL], labels.get(NAMESPACE_LABEL, namespace))
    return key, labels.get(TENANT_LABEL, DEFAULT_TENANT)


def is_injected(pod: Object) -> bool:
    return any(volume["name"] == _CONNECTION for volume in pod["spec"].get("volumes", []))


def has_connection(container: Object) -> bool:
    return any(mount["name"] == _CONNECTION for mount in container.get("volumeMounts", []))


def why_not_let_in(pod: Object, namespace: str, cache: DesiredCache | None) -> str:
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
    """Whether the pod's mount clashes with one of ours.

    Nothing can be mounted within a read-only volume, and ours are read-only too.
    """
    theirs, ours = (PurePosixPath(re.sub("^/var/run", "/run", each)) for each in (mount["mountPath"], path))
    volume: Object = next((each for each in pod["spec"]["volumes"] if each["name"] == mount["name"]), {})
    read_only = mount.get("readOnly") or volume.keys() & {"configMap", "secret", "projected", "downwardAPI"}
    return theirs.is_relative_to(ours) or bool(read_only and ours.is_relative_to(theirs))


def _mount(pod: Object, engines: list[Object], name: str, source: Object) -> None:
    volumes = pod["spec"].setdefault("volumes", [])
    if INJECTED not in pod["metadata"]["annotations"] or all(volume["name"] != name for volume in volumes):
        volumes.append({"name": name} | source)
    for engine in engines:
        for mount in engine.setdefault("volumeMounts", []):
            if _is_in_the_way(pod, mount, _MOUNTS[name]):
                raise Skip(f"its volume at {mount['mountPath']} leaves no room for ours at {_MOUNTS[name]}")
        engine["volumeMounts"].append({"name": name, "mountPath": _MOUNTS[name], "readOnly": True})


def _set(engines: list[Object], *variables: Object) -> None:
    """Set the engines' variables, unless the pod sets them itself."""
    for engine in engines:
        own = {variable["name"] for variable in engine.setdefault("env", [])}
        engine["env"] += [variable for variable in variables if variable["name"] not in own]


def _set_connector_settings(engines: list[Object], annotations: dict[str, str]) -> None:
    """The engine checks them, since they depend on the version of its package."""
    given = {
        name.removeprefix(SETTING): text for name, text in annotations.items() if name.startswith(SETTING)
    }
    if given:  # The kubelet would expand $(NAME).
        text = json.dumps(given, sort_keys=True).replace("$", "$$")
        _set(engines, *({"name": f"{switch['name']}_SETTINGS", "value": text} for switch in PLUG_INS))


def _let_the_autoscaler_evict(pod: Object) -> None:
    """Name our volumes as safe to evict.

    The autoscaler keeps a machine up for any other emptyDir or hostPath.
    """
    annotations = pod["metadata"]["annotations"]
    names = [name for name in annotations.get(_SAFE_TO_EVICT, "").split(",") if name]
    for volume in pod["spec"]["volumes"]:
        if volume["name"] in _MOUNTS and volume.keys() & {"emptyDir", "hostPath"}:
            annotations[_SAFE_TO_EVICT] = ",".join(names := list(dict.fromkeys([*names, volume["name"]])))


def _connect(
    pod: Object, engines: list[Object], namespace: str, cache: DesiredCache | None, host_paths: bool
) -> None:
    key, tenant = target_of(pod, namespace)
    if not all(re.fullmatch(DNS_LABEL, name) for name in (*key, tenant)):
        raise Skip(
            f"{CACHE_LABEL} must be NAME or NAME.NAMESPACE, {NAMESPACE_LABEL} a namespace, "
            f"and {TENANT_LABEL} a tenant's name"
        )
    if pod["metadata"]["labels"].get(NAMESPACE_LABEL, key.namespace) != key.namespace:
        raise Skip(f"{CACHE_LABEL} and {NAMESPACE_LABEL} name different namespaces")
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
        if host_paths and pod["metadata"]["annotations"].get(SHARED_MEMORY) != "false":
            sockets = {"path": key.socket_directory, "type": "DirectoryOrCreate"}
            _mount(pod, engines, _SOCKETS, {"hostPath": sockets})
            _set(engines, {"name": "KVCAIRN_SHARED_MEMORY_DIR", "value": _MOUNTS[_SOCKETS]})
    else:  # A file, since the pod is annotated only once it has a machine.
        zone = {"path": "zone", "fieldRef": {"fieldPath": f"metadata.annotations['{ZONE}']"}}
        _mount(pod, engines, _ZONE, {"downwardAPI": {"items": [zone]}})
        _set(engines, {"name": "KVCAIRN_ZONE_FILE", "value": f"{_MOUNTS[_ZONE]}/zone"})


def _join_network(pod: Object, namespace: str, cache: DesiredCache | None) -> None:
    annotations = pod["metadata"]["annotations"]
    if not (cache and cache.spec.transfer_network) or why_not_let_in(pod, namespace, cache):
        return
    if annotations.get(TRANSFER_NETWORK) == "false" or pod["spec"].get("hostNetwork"):
        return
    with contextlib.suppress(ValueError):  # Multus says what is wrong with the pod's own.
        if not networks.has_joined(cache, own := annotations.get(networks.NETWORKS, ""), namespace):
            annotations[networks.NETWORKS] = networks.joined(cache, own)


def _equip(pod: Object, engines: list[Object], images: Images, storage_class: str) -> None:
    annotations = pod["metadata"]["annotations"]
    _set_connector_settings(engines, annotations)
    if annotations.get(VLLM) != "none":
        _check_machine(pod["spec"])
        _mount(pod, engines, package.NAME, package.volume(pod, engines, storage_class))
        package.add_package(pod, engines, images)
        if annotations.get(VLLM) != "package":
            _set(engines, *PLUG_INS)


def injected(
    pod: Object,
    namespace: str,
    cache: DesiredCache | None,
    images: Images,
    host_paths: bool = True,
    storage_class: str = "",
) -> tuple[Object, str]:
    """The pod as it is to be, and a warning for whoever made it. `host_paths`: its namespace allows them.

    It is called again if a later webhook changes the pod, and then sees only to what is new.
    """
    if is_injected(pod) and INJECTED not in pod["metadata"].get("annotations", {}):
        return pod, ""  # By its owner.
    new = copy.deepcopy(pod)
    annotations = new["metadata"].setdefault("annotations", {})
    annotations.pop(SKIPPED, None)
    if not is_injected(pod):
        annotations.pop(INJECTED, None)
    try:
        if engines := [engine for engine in _engines(new) if not has_connection(engine)]:
            _connect(new, engines, namespace, cache, host_paths)
            _join_network(new, namespace, cache)
            _equip(new, engines, images, storage_class)
        package.put_on_paths(new)
        _let_the_autoscaler_evict(new)
        _check_names(new["spec"])
    except Skip as why:
        new, warning = copy.deepcopy(pod), f"the pod runs without the cache: {why}"
        new["metadata"].setdefault("annotations", {})[SKIPPED] = warning
        return new, warning
    annotations[INJECTED] = "true"
    return new, why_not_let_in(pod, namespace, cache)
