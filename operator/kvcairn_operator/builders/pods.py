"""A cache node's pod."""

import re
from collections.abc import Sequence

from kvcairn.util.address import DEFAULT_PORT, Address
from kvcairn.util.sizes import parse_size
from kvcairn_operator.builders import networks, secrets
from kvcairn_operator.builders.cache import Blocked, DesiredCache, digest
from kvcairn_operator.builders.certificates import Files
from kvcairn_operator.builders.overlap import ALLOW_PLAIN
from kvcairn_operator.builders.templates import laid_over
from kvcairn_operator.resources.models import HUGE_PAGES, MAX_DISKS, DiskTier, Object
from kvcairn_operator.resources.names import HTTP_PORT, USER, ZONE
from kvcairn_operator.resources.quantities import bytes_in

GPU = "nvidia.com/gpu"
# With no dash, since a claim is named VOLUME-POD and could then be taken for that of another cache.
DISK_VOLUMES = ("disk", *(f"disk{number}" for number in range(2, MAX_DISKS + 1)))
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
_OPENS_ALL_MEMORY = {"--shared-memory", "--nixl"}
_EXIT_SECONDS = 10
# Kubernetes would wait five minutes for a lost machine. A cache node is cheap to start again.
_LOST_MACHINE_SECONDS = 30


def from_field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def shares_all_memory(pod: Object) -> bool:
    """Whether the node of this pod, or of this template, lets engines reach any byte that it holds."""
    return any(_OPENS_ALL_MEMORY & set(each.get("args", ())) for each in pod["spec"].get("containers", ()))


def uses_nixl(cache: DesiredCache) -> bool:
    return bool(cache.spec.nixl) or "--nixl" in cache.spec.pod_template.args


def _huge_bytes(cache: DesiredCache) -> int:
    return bytes_in(cache.spec.pod_template.resources.limits.get(HUGE_PAGES, 0))


def memory_bytes(cache: DesiredCache) -> int:
    """A node's memory: the host tier, the process and its buffers, a full index, and a CUDA context."""
    tiers = cache.spec.tiers
    indexed = sum(tier.bytes for tier in (tiers.device, tiers.host) if tier)
    # Large entries take large buffers for compression, and small ones a large index.
    disks = max(tiers.disk.bytes // 128, 288 * _MIB) * tiers.disk.volumes if tiers.disk else 0
    host = 0 if _huge_bytes(cache) else tiers.host.bytes  # Kubernetes counts huge pages apart.
    s3 = 384 * _MIB + parse_size(tiers.s3.size) // 1024 if tiers.s3 else 0  # Its buffers, and its catalog.
    return host + 256 * _MIB + indexed // 128 + disks + (1024 * _MIB if tiers.device else 0) + s3


def _resources(cache: DesiredCache) -> Object:
    derived = {"memory": f"{-(-memory_bytes(cache) // _MIB)}Mi"} | (
        {GPU: 1} if cache.spec.tiers.device else {}
    )
    return {"requests": {"cpu": "500m"} | derived, "limits": derived}


def check_all_is_used(cache: DesiredCache) -> None:
    """What a pod is given and leaves unused is lost to others, and looks as if it helped."""
    given = cache.spec.pod_template
    asked = [*given.resources.requests, *given.resources.limits]
    for name in (name for name in asked if name.startswith("hugepages-")):
        if name != HUGE_PAGES or _huge_bytes(cache) < cache.spec.tiers.host.bytes:
            how = f"give a limit of {HUGE_PAGES} that is at least tiers.host.size, or take it out"
            raise Blocked("UnusedResource", f"nodes would not use {name} in podTemplate: {how}")
    if (rdma := [name for name in asked if name.startswith("rdma/")]) and not uses_nixl(cache):
        raise Blocked("UnusedResource", f"only NIXL would use {rdma[0]}: set spec.nixl, or take it out")
    if networks.NETWORKS in given.annotations and not (cache.spec.transfer_network or uses_nixl(cache)):
        how = "name the network in spec.transferNetwork instead, or set spec.nixl"
        raise Blocked("UnusedResource", f"nodes would not use {networks.NETWORKS} in podTemplate: {how}")
    if cache.spec.transfer_network and given.dump().get("hostNetwork"):
        how = "give podTemplate.args: [--transfer-interface=NAME] instead"
        raise Blocked("UnusedResource", f"a pod with hostNetwork cannot join spec.transferNetwork: {how}")


def check_tenants(cache: DesiredCache, files: Files) -> None:
    if uses_nixl(cache) and not secrets.has_one_tenant(files):
        how = "turn it off, or delete the CacheTenants"
        raise Blocked("NixlWithTenants", f"through NIXL any engine could read every tenant's KV: {how}")


def _policy(name: str) -> str:
    return re.sub("(?<=.)([A-Z])", r"-\1", name).lower()


def disk_volumes(cache: DesiredCache) -> tuple[str, ...]:
    return DISK_VOLUMES[: cache.spec.tiers.disk.volumes] if cache.spec.tiers.disk else ()


def _mount_path(volume: str) -> str:
    return _DISK if volume == DISK_VOLUMES[0] else f"{_DISK}-{volume}"


def _disk_flags(disk: DiskTier) -> list[str]:
    usable = disk.bytes * 93 // 100 - 32 * _MIB  # A file system's journal, tables and reserve.
    more = [f"--extra-disk={_mount_path(volume)}" for volume in DISK_VOLUMES[1 : disk.volumes]]
    return [f"--disk={_DISK}", *more, f"--disk-size={usable // _MIB}Mi", "--shrink-disk"]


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
    if policies := [tier.write_policy for tier in (tiers.redis, tiers.s3) if tier and tier.write_policy]:
        flags.append(f"--redis-write-policy={_policy(policies[0])}")
    if cache.node_local:
        whole = ["--shared-memory"] if secrets.has_one_tenant(files) else []  # Else each engine gets a ring.
        flags += ["--zone=$(MACHINE)", *whole, f"--shared-memory-dir={_SOCKETS}"]
    return flags + (["--nixl"] if spec.nixl else [])


def _from_secret(cache: DesiredCache, name: str, key: str) -> Object:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": cache.key.nodes_secret, "key": key}}}


def _s3_files(cache: DesiredCache, files: Files) -> Files:
    has_secret = cache.spec.tiers.s3 and cache.spec.tiers.s3.secret_name
    return {name: text for name, text in files.items() if has_secret and name.startswith("s3.")}


def _s3_variables(cache: DesiredCache, files: Files) -> list[Object]:
    if not (tier := cache.spec.tiers.s3):
        return []
    values = {
        "KVCAIRN_S3": tier.url,
        "KVCAIRN_S3_SIZE": tier.size,
        "KVCAIRN_S3_ENDPOINT": tier.endpoint,
        "KVCAIRN_S3_REGION": tier.region,
        "AWS_CA_BUNDLE": f"{_SECRETS}/s3.ca.crt" if "s3.ca.crt" in _s3_files(cache, files) else None,
    }
    keys = [_from_secret(cache, name, f"s3.{name}") for name in secrets.S3_KEYS if tier.secret_name]
    return [{"name": name, "value": value} for name, value in values.items() if value] + keys


def _variables(cache: DesiredCache, files: Files) -> list[Object]:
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
    values |= {"TRANSFER_INTERFACE": networks.INTERFACE} if cache.spec.transfer_network else {}
    return [
        from_field("MACHINE", "spec.nodeName"),
        from_field("POD_NAME", "metadata.name"),
        *({"name": f"KVCAIRN_{name}", "value": value} for name, value in values.items()),
        *([_from_secret(cache, "KVCAIRN_REDIS", "redis.url")] if cache.spec.tiers.redis else []),
        *_s3_variables(cache, files),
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
        "env": _variables(cache, files),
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
        + [{"name": volume, "mountPath": _mount_path(volume)} for volume in disk_volumes(cache)],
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
    if disk := cache.spec.tiers.disk:
        homes = zip(DISK_VOLUMES, ["/var/lib", *(disk.extra_paths or ())], strict=False)
        paths |= {volume: f"{home}/kvcairn/{key.namespace}/{key.name}" for volume, home in homes}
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


def _annotations(cache: DesiredCache, files: Files) -> dict[str, str]:
    # A node reads these at start only. They may hold passwords, so a digest is too short to check a guess.
    read_once = {"redis": cache.spec.tiers.redis and files["redis.url"], "s3": _s3_files(cache, files)}
    annotations = {f"kvcairn.io/{name}": digest(value)[:6] for name, value in read_once.items() if value}
    if cache.spec.transfer_network:
        try:
            given = cache.spec.pod_template.annotations.get(networks.NETWORKS, "")
            annotations[networks.NETWORKS] = networks.joined(cache, given)
        except ValueError as error:
            raise Blocked("InvalidSpec", f"{networks.NETWORKS} in podTemplate: {error}") from error
    return annotations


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
    if spec.tiers.s3 and spec.tiers.s3.service_account_name:
        pod["serviceAccountName"] = spec.tiers.s3.service_account_name
    metadata = {"labels": cache.key.labels("node"), "annotations": _annotations(cache, files)}
    return laid_over({"metadata": metadata, "spec": pod}, spec.pod_template)
