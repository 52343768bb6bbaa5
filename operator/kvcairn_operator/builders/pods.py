"""A cache node's pod."""

import re

from kvcairn._address import DEFAULT_PORT, Address
from kvcairn_operator.builders.cache import Cache, digest
from kvcairn_operator.certificates import Files
from kvcairn_operator.models import DiskTier, Object
from kvcairn_operator.names import HTTP_PORT, USER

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
_EXIT_SECONDS = 10
# Kubernetes would wait five minutes for a lost machine. A cache node is cheap to start again.
_LOST_MACHINE_SECONDS = 30


def from_field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def memory_bytes(cache: Cache) -> int:
    """The host tier, the process and its buffers, an index of all that it can hold, and a CUDA context."""
    tiers = cache.spec.tiers
    indexed = sum(tier.bytes for tier in (tiers.device, tiers.host, tiers.disk) if tier)
    return tiers.host.bytes + 256 * _MIB + indexed // 128 + (1024 * _MIB if tiers.device else 0)


def _resources(cache: Cache) -> Object:
    given = cache.spec.pod_template.resources
    memory = (
        given.requests.get("memory") or given.limits.get("memory") or f"{-(-memory_bytes(cache) // _MIB)}Mi"
    )
    derived = {"memory": memory} | ({GPU: 1} if cache.spec.tiers.device and GPU not in given.limits else {})
    # With a limit and no request, Kubernetes requests the limit.
    cpu = {} if "cpu" in given.limits else {"cpu": "500m"}
    return {"requests": cpu | derived | given.requests, "limits": derived | given.limits}


def _policy(name: str) -> str:
    return re.sub("(?<=.)([A-Z])", r"-\1", name).lower()


def _disk_flags(disk: DiskTier) -> list[str]:
    usable = disk.bytes * 93 // 100 - 32 * _MIB  # A file system's journal, tables and reserve.
    return [f"--disk={_DISK}", f"--disk-size={usable // _MIB}Mi", "--shrink-disk"]


def _flags(cache: Cache, files: Files) -> list[str]:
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
    ]
    if spec.tls.enabled:
        flags += [f"--tls-cert={_SECRETS}/tls.crt", f"--tls-key={_SECRETS}/tls.key"]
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


def _container(cache: Cache, files: Files) -> Object:
    images, tiers = cache.settings.images, cache.spec.tiers

    def probe(path: str, period: int, failures: int) -> Object:
        request = {"path": path, "port": "http"}
        return {
            "httpGet": request,
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    redis_url = {"secretKeyRef": {"name": cache.key.nodes_secret, "key": "redis.url"}}
    return {
        "name": "node",
        "image": cache.spec.image or (images.cuda_node if tiers.device else images.node),
        "imagePullPolicy": images.pull_policy,
        "command": ["kvcairn", "node"],
        "args": _flags(cache, files),
        "env": [from_field("MACHINE", "spec.nodeName"), {"name": "KVCAIRN_KEPT_PURGES", "value": "1"}]
        + ([{"name": "KVCAIRN_REDIS", "valueFrom": redis_url}] if tiers.redis else []),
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


def _use_a_gpu(pod: Object) -> None:
    if all(toleration.get("key") != GPU for toleration in pod["tolerations"]):
        pod["tolerations"].append({"key": GPU, "operator": "Exists", "effect": "NoSchedule"})


def _use_the_machine(cache: Cache, pod: Object) -> None:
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
        | {field: node[field] for field in ("image", "imagePullPolicy", "resources")}
    ]


def common_spec(cache: Cache, user: int, tolerations: list[Object]) -> Object:
    """What nodes and a managed Redis have alike."""
    given = cache.spec.pod_template
    own = {"runAsUser": user, "runAsGroup": user, "fsGroup": user, "fsGroupChangePolicy": "OnRootMismatch"}
    taints = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}
    taints -= {toleration.get("key") for toleration in tolerations}
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": own if given.security_context is None else given.security_context,
        "imagePullSecrets": list(
            {
                s.get("name"): s for s in (*cache.settings.images.pull_secrets, *given.image_pull_secrets)
            }.values()
        ),
        "tolerations": [
            {
                "key": key,
                "operator": "Exists",
                "effect": "NoExecute",
                "tolerationSeconds": _LOST_MACHINE_SECONDS,
            }
            for key in sorted(taints)
        ]
        + tolerations,
    }


def node_template(cache: Cache, files: Files) -> Object:
    spec, labels = cache.spec, cache.key.labels("node")
    given = spec.pod_template.dump()
    pod: Object = common_spec(cache, USER, given["tolerations"]) | {
        "containers": [_container(cache, files)],
        "terminationGracePeriodSeconds": spec.hand_over_seconds + _EXIT_SECONDS,
        "volumes": [{"name": "secrets", "secret": {"secretName": cache.key.nodes_secret}}],
    }
    if spec.tiers.device:
        _use_a_gpu(pod)
    if cache.node_local:
        _use_the_machine(cache, pod)
    else:
        spread = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
        }
        pod["topologySpreadConstraints"] = [spread | {"labelSelector": {"matchLabels": labels}}]
    passed = (
        "nodeSelector",
        "affinity",
        "topologySpreadConstraints",
        "priorityClassName",
        "runtimeClassName",
    )
    pod |= {field: given[field] for field in passed if field in given}
    # A node reads the URL at start only. It may hold a password, so this is too short to check a guess.
    redis = {"kvcairn.io/redis": digest(files["redis.url"])[:6]} if spec.tiers.redis else {}
    return {
        "metadata": {"labels": given["labels"] | labels, "annotations": given["annotations"] | redis},
        "spec": pod,
    }
