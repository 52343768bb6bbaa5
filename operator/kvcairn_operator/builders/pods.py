"""A cache node's pod."""

import re
from collections.abc import Sequence

from kvcairn.util.address import DEFAULT_PORT, Address
from kvcairn_operator.builders.cache import Blocked, DesiredCache, digest
from kvcairn_operator.builders.certificates import Files
from kvcairn_operator.builders.overlap import ALLOW_PLAIN
from kvcairn_operator.builders.templates import laid_over
from kvcairn_operator.resources.models import DiskTier, Object
from kvcairn_operator.resources.names import HTTP_PORT, USER, ZONE

GPU = "nvidia.com/gpu"
DISK_VOLUME = "disk"
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_MIB = 1 << 20
_SECRETS, _DISK, _SOCKETS = "/etc/kvcairn", "/var/lib/kvcairn", "/run/kvcairn"
_MACHINE = "/etc/kvcairn-machine"
_GPU_TAINTS = (GPU, "amd.com/gpu")
_MORE_NETWORKS = "k8s.v1.cni.cncf.io/networks"
_EXIT_SECONDS = 10
# Kubernetes would wait five minutes for a lost machine. A cache node is cheap to start again.
_LOST_MACHINE_SECONDS = 30


def from_field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def memory_bytes(cache: DesiredCache) -> int:
    """A node's memory: the host tier, the process and its buffers, a full index, and a CUDA context."""
    tiers = cache.spec.tiers
    indexed = sum(tier.bytes for tier in (tiers.device, tiers.host, tiers.disk) if tier)
    return tiers.host.bytes + 256 * _MIB + indexed // 128 + (1024 * _MIB if tiers.device else 0)


def _resources(cache: DesiredCache) -> Object:
    derived = {"memory": f"{-(-memory_bytes(cache) // _MIB)}Mi"} | (
        {GPU: 1} if cache.spec.tiers.device else {}
    )
    return {"requests": {"cpu": "500m"} | derived, "limits": derived}


def check_all_is_used(cache: DesiredCache) -> None:
    """What a pod is given and leaves unused is lost to others, and looks as if it helped."""
    given = cache.spec.pod_template
    asked = [*given.resources.requests, *given.resources.limits]
    if huge := [name for name in asked if name.startswith("hugepages-")]:
        why = "the host tier asks for transparent huge pages by itself"
        raise Blocked("UnusedResource", f"nodes do not use {huge[0]}: take it out of podTemplate, as {why}")
    for_nixl = [name for name in (*asked, *given.annotations) if name.startswith(("rdma/", _MORE_NETWORKS))]
    if for_nixl and "--nixl" not in given.args:
        how = "give an image that has it and podTemplate.args: [--nixl], or take that out of podTemplate"
        raise Blocked("UnusedResource", f"only NIXL would use {for_nixl[0]}: {how}")


def _policy(name: str) -> str:
    return re.sub("(?<=.)([A-Z])", r"-\1", name).lower()


def _disk_flags(disk: DiskTier) -> list[str]:
    usable = disk.bytes * 93 // 100 - 32 * _MIB  # A file system's journal, tables and reserve.
    return [f"--disk={_DISK}", f"--disk-size={usable // _MIB}Mi", "--shrink-disk"]


def _flags(cache: DesiredCache, files: Files) -> list[str]:
    spec, tiers = cache.spec, cache.spec.tiers
    flags = [
        f"--listen={Address(cache.settings.host, DEFAULT_PORT)}",
        f"--http={Address(cache.settings.host, HTTP_PORT)}",
        f"--host-memory={tiers.host.size}",
        f"--peers={cache.key.address}",
        f"--tenants={_SECRETS}/tenants.toml",
        f"--ca-file={_SECRETS}/trusted.crt",
        "--on-stop=both",
        f"--grace-seconds={spec.hand_over_seconds}",
        f"--tls-cert={_SECRETS}/tls.crt",
        f"--tls-key={_SECRETS}/tls.key",
    ]
    if tiers.device:
        flags.append(f"--device-memory={tiers.device.size}")
    if tiers.disk:
        flags += _disk_flags(tiers.disk)
    if written := tiers.disk or tiers.device:
        flags.append(f"--write-policy={_policy(written.write_policy)}")
        flags += [f"--hit-threshold={written.hit_threshold}"] if written.hit_threshold else []
    if tiers.redis and "redis.password" in files:
        flags.append(f"--redis-password-file={_SECRETS}/redis.password")
    if tiers.redis and tiers.redis.write_policy:
        flags.append(f"--redis-write-policy={_policy(tiers.redis.write_policy)}")
    if cache.node_local:
        flags += ["--zone=$(MACHINE)", "--shared-memory", f"--shared-memory-dir={_SOCKETS}"]
    return flags


def _variables(cache: DesiredCache) -> list[Object]:
    """A node's environment.

    A pinned image ignores a variable that it does not know, and would stop at such a flag.
    """
    values = {
        "KEPT_PURGES": "1",
        "CACHE_WIDE_QUOTAS": "1",
        "VIEWER_CREDENTIAL_FILE": f"{_SECRETS}/viewer",
        "ALLOW_PLAIN_FILE": f"{_SECRETS}/{ALLOW_PLAIN}",
    }
    values |= {"REBALANCE": "0"} if cache.node_local else {"SURGE": "1", "ZONE_FILE": f"{_MACHINE}/zone"}
    redis_url = {"secretKeyRef": {"name": cache.key.nodes_secret, "key": "redis.url"}}
    return [
        from_field("MACHINE", "spec.nodeName"),
        from_field("POD_NAME", "metadata.name"),
        *({"name": f"KVCAIRN_{name}", "value": value} for name, value in values.items()),
        *([{"name": "KVCAIRN_REDIS", "valueFrom": redis_url}] if cache.spec.tiers.redis else []),
    ]


def _container(cache: DesiredCache, files: Files) -> Object:
    images, tiers = cache.settings.images, cache.spec.tiers

    def probe(path: str, period: int, failures: int) -> Object:
        request = {"path": path, "port": "http"}
        return {
            "httpGet": request,
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    return {
        "name": "node",
        "image": cache.spec.image or (images.cuda_node if tiers.device else images.node),
        "imagePullPolicy": images.pull_policy,
        "command": ["kvcairn", "node"],
        "args": _flags(cache, files),
        "env": _variables(cache),
        "ports": [
            {"name": "cache", "containerPort": DEFAULT_PORT},
            {"name": "http", "containerPort": HTTP_PORT},
        ],
        # Reserving a large host tier and reading a large disk's headers take minutes.
        "startupProbe": probe("/readyz", 1, 1800),
        "readinessProbe": probe("/readyz", 5, 3),
        "livenessProbe": probe("/healthz", 10, 6),
        "resources": _resources(cache),
        "securityContext": RESTRICTED,
        "terminationMessagePolicy": "FallbackToLogsOnError",  # So that the status can say why it stopped.
        "volumeMounts": [{"name": "secrets", "mountPath": _SECRETS, "readOnly": True}]
        + ([{"name": DISK_VOLUME, "mountPath": _DISK}] if tiers.disk else []),
    }


def _tolerate_gpus(pod: Object, taints: Sequence[str]) -> None:
    pod["tolerations"] += [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]


def _spread(cache: DesiredCache, pod: Object) -> None:
    """Spread the nodes over machines and zones.

    A constraint on zones would undo the one on machines where they have no zone.
    """
    nodes = {"labelSelector": {"matchLabels": cache.key.labels("node")}}
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    apart = {"weight": 50, "podAffinityTerm": nodes | {"topologyKey": "topology.kubernetes.io/zone"}}
    pod["topologySpreadConstraints"] = [spread | nodes]
    pod["affinity"] = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}}
    zone = {"path": "zone", "fieldRef": {"fieldPath": f"metadata.annotations['{ZONE}']"}}
    pod["volumes"].append({"name": "machine", "downwardAPI": {"items": [zone]}})
    pod["containers"][0]["volumeMounts"].append({"name": "machine", "mountPath": _MACHINE, "readOnly": True})


def _use_the_machine(cache: DesiredCache, pod: Object) -> None:
    """The kubelet makes a machine's directories for root, so a first container gives them to the node."""
    key, (node,) = cache.key, pod["containers"]
    paths = {"sockets": key.socket_directory}
    if cache.spec.tiers.disk:
        paths[DISK_VOLUME] = f"/var/lib/kvcairn/{key.namespace}/{key.name}"
    pod["volumes"] += [
        {"name": n, "hostPath": {"path": p, "type": "DirectoryOrCreate"}} for n, p in paths.items()
    ]
    node["volumeMounts"].append({"name": "sockets", "mountPath": _SOCKETS})
    mounts = [mount for mount in node["volumeMounts"] if mount["name"] in paths]
    as_root = {"runAsNonRoot": False, "runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": ["CHOWN"]}}
    owner = str(pod["securityContext"].get("runAsUser", USER))
    pod["initContainers"] = [
        {
            "name": "directories",
            "command": ["chown", owner, *(mount["mountPath"] for mount in mounts)],
            "securityContext": RESTRICTED | as_root,
            "volumeMounts": mounts,
        }
        | {field: node[field] for field in ("image", "imagePullPolicy")}
        | {
            "resources": {
                "requests": {"cpu": "10m", "memory": "32Mi"},
                "limits": {"cpu": "1", "memory": "32Mi"},
            }
        }
    ]


def common_spec(cache: DesiredCache, user: int) -> Object:
    """What nodes and a managed Redis have alike."""
    given = cache.spec.pod_template
    own = {"runAsUser": user, "runAsGroup": user, "fsGroup": user, "fsGroupChangePolicy": "OnRootMismatch"}
    lost = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_MACHINE_SECONDS}
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": own if given.security_context is None else given.security_context,
        "imagePullSecrets": [*cache.settings.images.pull_secrets, *given.image_pull_secrets],
        "tolerations": [{"key": f"node.kubernetes.io/{key}"} | lost for key in ("not-ready", "unreachable")],
    }


def node_template(cache: DesiredCache, files: Files, engines_tolerations: Sequence[Object] = ()) -> Object:
    spec = cache.spec
    pod: Object = common_spec(cache, USER) | {
        "containers": [_container(cache, files)],
        "terminationGracePeriodSeconds": spec.hand_over_seconds + _EXIT_SECONDS,
        "volumes": [{"name": "secrets", "secret": {"secretName": cache.key.nodes_secret}}],
    }
    if cache.node_local:
        _tolerate_gpus(pod, _GPU_TAINTS)
        pod["tolerations"] += [each for each in engines_tolerations if each not in pod["tolerations"]]
        _use_the_machine(cache, pod)
    else:
        _tolerate_gpus(pod, [GPU] if spec.tiers.device else [])
        _spread(cache, pod)
    # A node reads the URL at start only. It may hold a password, so this is too short to check a guess.
    redis = {"kvcairn.io/redis": digest(files["redis.url"])[:6]} if spec.tiers.redis else {}
    metadata = {"labels": cache.key.labels("node"), "annotations": redis}
    return laid_over({"metadata": metadata, "spec": pod}, spec.pod_template)
