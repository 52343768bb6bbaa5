"""The custom resources. `make crds` turns these into crds/, and each docstring into `kubectl explain`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from kvcairn.util.sizes import parse_size
from kvcairn_operator.resources.names import DNS_LABEL

Object = dict[str, Any]  # A Kubernetes object, or a part of one.


def rules(*checks: tuple[str, str]) -> Any:
    """CEL that must hold, each with what the API server says if it does not."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in checks]}


def _text_or_integer(*checks: tuple[str, str]) -> WithJsonSchema:
    """A bare number passes the schema, so that a rule can say what it lacks."""
    return WithJsonSchema({"x-kubernetes-int-or-string": True, "maxLength": 32} | rules(*checks))


_HOW_TO_WRITE = "write a number and a unit, with no space and no B, as in 512Mi, 8Gi or 1.5T"


def _size(least: str) -> WithJsonSchema:
    well_formed = r"type(self) == string && self.matches('^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$')"
    in_range = f"!quantity(self).isLessThan(quantity('{least}'))"
    in_range += " && !quantity(self).isGreaterThan(quantity('15Ti'))"
    return _text_or_integer(
        (well_formed, _HOW_TO_WRITE), (f"!({well_formed}) || {in_range}", f"must be from {least} to 15Ti")
    )


Name = Annotated[str, Field(max_length=63, pattern=f"^{DNS_LABEL}$")]
ObjectName = Annotated[str, Field(max_length=253, pattern=f"^{DNS_LABEL}([.]{DNS_LABEL})*$")]
Namespaces = Annotated[list[Name], Field(max_length=256, json_schema_extra={"x-kubernetes-list-type": "set"})]
Size = Annotated[str, _size("1Mi")]
VolumeSize = Annotated[str, _size("128Mi")]
Duration = Annotated[
    str,
    _text_or_integer(
        (
            "type(self) == string && self.matches('^([1-9][0-9]{0,3}[smh]|[1-9][0-9]{0,2}d)$')",
            "write a whole number and s, m, h or d, as in 90m, 12h or 7d, up to 999d",
        )
    ),
]
HitThreshold = Annotated[int, Field(ge=1, le=1_000_000)]
_UNCHECKED: Object = {"x-kubernetes-preserve-unknown-fields": True}
# Only a field with no type takes both 0.1 and 100m.
_CPU = _UNCHECKED | {"description": "As in 2, 0.1 or 100m.", "pattern": "^[0-9]*[.]?[0-9]+m?$", "minimum": 0}
_MEMORY = {"description": "As in 9Gi.", "x-kubernetes-int-or-string": True, "maxLength": 32} | rules(
    ("type(self) == string && isQuantity(self)", _HOW_TO_WRITE)
)
HUGE_PAGES = "hugepages-2Mi"
_HUGE = _MEMORY | {"description": "Reserved huge pages, which hold a node's host tier in place of memory."}
_RESOURCES = {"cpu": _CPU, "memory": _MEMORY, HUGE_PAGES: _HUGE}
Quantities = Annotated[Object, WithJsonSchema({"type": "object", "properties": _RESOURCES} | _UNCHECKED)]
MAX_DISKS = 16
Directory = Annotated[str, Field(max_length=255, pattern="^(/[A-Za-z0-9_][-A-Za-z0-9_.]*)+$")]
# Kubernetes checks these when the operator passes them on, and the status has its answer.
Passed = Annotated[Object, WithJsonSchema({"type": "object"} | _UNCHECKED)]
WritePolicy = Literal["WriteThrough", "WriteThroughSelective", "WriteBack"]


class ResourceModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, use_attribute_docstrings=True)

    def dump(self) -> Object:
        return self.model_dump(by_alias=True, exclude_none=True)


class Resources(ResourceModel):
    requests: Quantities = {}
    """By default some CPU, and memory for the tiers."""
    limits: Quantities = {}
    """By default the memory that is requested."""
    claims: list[Passed] | None = None
    """As in a container."""


class PodTemplate(ResourceModel):
    model_config = ConfigDict(extra="allow", json_schema_extra=_UNCHECKED)

    labels: dict[str, str] = {}
    """Added to the pods."""
    annotations: dict[str, str] = {}
    """Added to the pods."""
    resources: Resources = Resources()
    """Laid over the derived resources of our container."""
    args: list[str] = []
    """Added to our container's. Of a flag that is given twice, the later counts."""
    env: list[Passed] = []
    """Added to our container."""
    env_from: list[Passed] = []
    """Added to our container."""
    volume_mounts: list[Passed] = []
    """Added to our container."""
    volumes: list[Passed] = []
    """Added to the pods."""
    containers: list[Passed] = []
    """Sidecars."""
    init_containers: list[Passed] = []
    """Added to the pods."""
    tolerations: list[Passed] = []
    """Added to the pods. One with the key of a default replaces that."""
    image_pull_secrets: list[Passed] = []
    """Added to the chart's."""
    node_selector: dict[str, str] | None = None
    """As in a pod. In NodeLocal mode it chooses the machines."""
    affinity: Passed | None = None
    """As in a pod. By default a Pool's nodes are spread over zones where that is possible."""
    topology_spread_constraints: list[Passed] | None = None
    """As in a pod. By default a Pool's nodes are spread over machines where that is possible."""
    priority_class_name: str | None = None
    """As in a pod."""
    runtime_class_name: str | None = None
    """As in a pod."""
    security_context: Passed | None = None
    """Replaces the pods' own, as where the platform assigns user ids."""


class MemoryTier(ResourceModel):
    size: Size
    """On each node, reserved at start."""

    @property
    def bytes(self) -> int:
        return parse_size(self.size)


_S3_URL = "s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[A-Za-z0-9_=-][A-Za-z0-9_.=-]*)*/?"
_ENDPOINT = r"https?://([A-Za-z0-9_.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[A-Za-z0-9_./-]*)?"
_THRESHOLD_RULE = (
    "!has(self.hitThreshold) || self.writePolicy == 'WriteThroughSelective'",
    "hitThreshold goes with writePolicy: WriteThroughSelective",
)


class DeviceTier(MemoryTier):
    model_config = ConfigDict(json_schema_extra=rules(_THRESHOLD_RULE))

    write_policy: WritePolicy = "WriteThrough"
    """What the host tier backs up: all, what has had hitThreshold hits, or what the device evicts."""
    hit_threshold: HitThreshold | None = None
    """Hits after which WriteThroughSelective backs a conversation up; 2 if unset."""


class DiskTier(ResourceModel):
    model_config = ConfigDict(json_schema_extra=rules(_THRESHOLD_RULE))

    size: VolumeSize
    """Of each node's volume. About 7% of it is left to the file system. It can be changed either way."""
    count: Annotated[int, Field(ge=1, le=MAX_DISKS)] | None = None
    """In Pool mode, how many such volumes each node has; 1 if unset."""
    extra_paths: (
        Annotated[
            list[Directory],
            Field(max_length=MAX_DISKS - 1, json_schema_extra={"x-kubernetes-list-type": "set"}),
        ]
        | None
    ) = None
    """In NodeLocal mode, where more disks are mounted on each machine. Each holds `size` too."""
    storage_class_name: ObjectName | None = None
    """By default, the cluster's default class."""
    write_policy: WritePolicy = "WriteThrough"
    """When the disk gets a sequence: as it is stored, after hitThreshold hits, or as memory evicts it."""
    hit_threshold: HitThreshold | None = None
    """Hits after which WriteThroughSelective writes a conversation; 2 if unset."""

    @property
    def bytes(self) -> int:
        return parse_size(self.size)

    @property
    def volumes(self) -> int:
        return self.count or 1 + len(self.extra_paths or ())


class S3Spec(ResourceModel):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.secretName) || !has(self.serviceAccountName)",
                "give secretName for keys, or serviceAccountName for the pods' own identity, and not both",
            )
        )
    )

    url: Annotated[str, Field(max_length=512, pattern=f"^{_S3_URL}$")]
    """As in s3://BUCKET/PREFIX. The bucket must exist, and no other cache may use the prefix."""
    size: Size
    """What it may hold, from all nodes together. Each node needs a thousandth of that in memory."""
    endpoint: Annotated[str, Field(max_length=512, pattern=f"^{_ENDPOINT}$")] | None = None
    """Its server if that is not AWS, as in https://HOST:PORT."""
    region: Annotated[str, Field(max_length=63, pattern="^[a-zA-Z0-9-]+$")] | None = None
    """The bucket's region."""
    secret_name: ObjectName | None = None
    """A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and maybe the server's `ca.crt`."""
    service_account_name: ObjectName | None = None
    """In place of a Secret: the nodes' service account, to which the platform gives a role."""
    write_policy: WritePolicy | None = None
    """When S3 gets a sequence. By default, when Redis does, or else the disk."""


class RedisSpec(ResourceModel):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "has(self.size) != has(self.secretName)",
                "give size for a Redis that the operator runs, or secretName for your own, and not both",
            ),
            (
                "has(self.size) || "
                "!(has(self.nodeSelector) || has(self.tolerations) || has(self.podTemplate))",
                "nodeSelector, tolerations and podTemplate are for a Redis that the operator runs",
            ),
        )
    )

    size: Size | None = None
    """The memory of a Redis that the operator runs."""
    secret_name: ObjectName | None = None
    """For your own Redis, Valkey or Sentinels: a Secret with `url`, and maybe `password` and `ca.crt`."""
    write_policy: WritePolicy | None = None
    """When Redis gets a sequence. By default, when the disk does."""
    node_selector: dict[str, str] | None = None
    """As in a pod, for a Redis that the operator runs."""
    tolerations: list[Passed] | None = None
    """As in a pod, for a Redis that the operator runs."""
    pod_template: PodTemplate | None = None
    """Changes to the pod of a Redis that the operator runs. Any other field of a pod's spec is passed on."""


class Tiers(ResourceModel):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.device) || !has(self.disk) || self.device.writePolicy == 'WriteThrough'",
                "with a disk, the device holds copies only: set the disk's writePolicy instead",
            ),
            (
                "!has(self.s3) || !has(self.s3.writePolicy) || !has(self.redis)"
                " || !has(self.redis.writePolicy) || self.s3.writePolicy == self.redis.writePolicy",
                "Redis and S3 get a sequence at the same time: give one writePolicy",
            ),
        )
    )

    device: DeviceTier | None = None
    """GPU memory. Each node then requests one nvidia.com/gpu, and runs the CUDA image."""
    host: MemoryTier
    """Host memory. A pod's memory request is derived from it."""
    disk: DiskTier | None = None
    """A volume for each node, which outlives its restarts."""
    redis: RedisSpec | None = None
    """A directory of what nodes hold, and a tier that they share. Needed past 16 nodes."""
    s3: S3Spec | None = None
    """A tier in an S3 bucket that all nodes share, beside or instead of Redis."""


class Tls(ResourceModel):
    model_config = ConfigDict(
        json_schema_extra=rules(("self.enabled || !has(self.secretName)", "secretName needs enabled: true"))
    )

    enabled: bool = True
    """Without it, pages cross the network unencrypted."""
    secret_name: ObjectName | None = None
    """A Secret with tls.crt, tls.key and ca.crt, for NAME.NAMESPACE.svc. By default one is issued."""


class NetworkPolicy(ResourceModel):
    enabled: bool = True
    """Let only this namespace, the engines' namespaces and the operator reach the nodes' data port."""


def _memory_fits(kind: str) -> tuple[str, str]:
    memory, host = f"self.podTemplate.resources.{kind}.memory", "self.tiers.host.size"
    malformed = " || ".join(f"type({size}) != string || !isQuantity({size})" for size in (memory, host))
    huge = "self.podTemplate.resources.limits." + HUGE_PAGES.replace("-", "__dash__")
    return (
        f"!has({memory}) || has({huge}) || {malformed} || "
        f"!quantity({memory}).isLessThan(quantity({host}).add(quantity('128Mi')))",
        f"podTemplate.resources.{kind}.memory must be at least 128Mi above tiers.host.size, or left out",
    )


class ClusterSpec(ResourceModel):
    """What the cache is to be."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            ("self.mode == oldSelf.mode", "mode cannot be changed; make another CacheCluster"),
            (
                "self.mode != 'NodeLocal' || self.replicas == 1",
                "NodeLocal mode runs a node on each machine: drop replicas, and use podTemplate.nodeSelector",
            ),
            (
                "self.mode != 'NodeLocal' || !has(self.tiers.disk) || !has(self.tiers.disk.storageClassName)",
                "NodeLocal mode uses each machine's own disk: leave storageClassName out",
            ),
            (
                "!has(self.tiers.disk) || "
                "(self.mode == 'NodeLocal' ? !has(self.tiers.disk.count) : !has(self.tiers.disk.extraPaths))",
                "for several disks, give tiers.disk.count in Pool mode, and extraPaths in NodeLocal mode",
            ),
            (
                "self.replicas <= 16 || has(self.tiers.redis)",
                "past 16 replicas, lookups need the directory: add tiers.redis",
            ),
            _memory_fits("requests"),
            _memory_fits("limits"),
        )
    )

    mode: Literal["Pool", "NodeLocal"] = "Pool"
    """Pool runs `replicas` nodes anywhere. NodeLocal runs one on each machine, read through shared memory."""
    replicas: Annotated[int, Field(ge=0, le=1000)] = 1
    """Cache nodes. One that is to go first hands its sequences to the others. At 0, volumes are kept."""
    tiers: Tiers
    """Where pages are kept."""
    tls: Tls = Tls()
    """Encryption between engines and nodes."""
    engine_namespaces: Namespaces = []
    """Other namespaces whose pods may use the cache as the default tenant."""
    network_policy: NetworkPolicy = NetworkPolicy()
    """Who can connect to the nodes."""
    transfer_network: (
        Annotated[str, Field(max_length=317, pattern=f"^({DNS_LABEL}/)?{DNS_LABEL}([.]{DNS_LABEL})*$")] | None
    ) = None
    """A Multus network for large transfers, as NAME or NAMESPACE/NAME. Nodes and labelled pods join it."""
    nixl: bool | None = None
    """Let engines read through NIXL, as for RDMA. It has no credential and no TLS, so no CacheTenants."""
    hand_over_seconds: Annotated[int, Field(ge=5, le=86400)] = 120
    """How long a node that stops may take to save its sequences, the most valuable first."""
    surge: bool = True
    """Add a node for as long as a restart or a drain takes, if the others have no room for its sequences."""
    overlap_seconds: Annotated[int, Field(ge=0, le=604800)] = 300
    """How long nodes still take an old credential, or clients without TLS, after engines got the new."""
    retention: Duration | None = None
    """KV is gone from every tier this long after it was computed, as in 12h or 7d."""
    volume_retention: Literal["Delete", "Retain"] = "Delete"
    """What becomes of a volume when its node is scaled away or the CacheCluster is deleted."""
    image: str | None = None
    """Pins the nodes' image. By default it is the one that the chart names."""
    pod_template: PodTemplate = PodTemplate()
    """Changes to the nodes' pods. Any other field of a pod's spec is passed on."""


class TenantSpec(ResourceModel):
    """Whose tenant it is, and what it may hold."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "has(self.name) ? has(oldSelf.name) && self.name == oldSelf.name : !has(oldSelf.name)",
                "name cannot be changed",
            )
        )
    )

    cache: Annotated[Name, Field(json_schema_extra=rules(("self == oldSelf", "cache cannot be changed")))]
    """A CacheCluster in this namespace."""
    name: Name | None = None
    """The tenant's name, if not this resource's: two caches can then each have a tenant of one name."""
    quota: Size | None = None
    """Both a limit and a guarantee, for the whole cache."""
    retention: Duration | None = None
    """Its KV is gone this long after it was computed, or after the cache's time if that is shorter."""
    credential_secret_name: ObjectName | None = None
    """A Secret here whose key `credential` is to be the tenant's. By default one is generated."""
    engine_namespaces: Namespaces = []
    """Other namespaces whose pods may use the cache as this tenant."""


class Condition(ResourceModel):
    type: str
    """What it is about."""
    status: Literal["True", "False", "Unknown"]
    """Whether that is so."""
    reason: str
    """Why, in a word."""
    message: str = ""
    """Why, in a sentence."""
    observed_generation: int | None = None
    """The generation that it is about."""
    last_transition_time: Annotated[str, Field(json_schema_extra={"format": "date-time"})] | None = None
    """When the status last changed."""


class Status(ResourceModel):
    observed_generation: int | None = None
    """The generation that the operator last acted on."""
    conditions: (
        Annotated[
            list[Condition],
            Field(
                json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
            ),
        ]
        | None
    ) = None
    """Ready; and for a CacheCluster, Progressing and Degraded."""
    connection_secret: str | None = None
    """The Secret here with all that an engine needs: address, credential and ca.crt."""
    used: str | None = None
    """What is stored on all nodes, and the room that there is for it."""


class Sizing(ResourceModel):
    """The hit rate of about the last hour, and what it would have been with another capacity."""

    half: str
    """With half the capacity."""
    current: str
    """As it was."""
    double: str
    """With twice the capacity."""
    quadruple: str
    """With four times the capacity."""


class Saved(ResourceModel):
    """What engines were spared in the last 15 minutes."""

    tokens: str
    """Loaded, beyond what the engines had themselves."""
    gpu_time: str | None = None
    """What their prefill would have taken, at the rates that the engines measured."""
    first_token: str | None = None
    """The mean time to the first token with a hit, and without."""


class ClusterStatus(Status):
    """What the operator last saw."""

    replicas: int | None = None
    """Nodes that exist."""
    ready_replicas: int | None = None
    """Nodes that are ready."""
    ready: str | None = None
    """Nodes that are ready, of those wanted."""
    selector: str | None = None
    """Selects the nodes' pods."""
    address: str | None = None
    """What engines connect to."""
    hit_rate: str | None = None
    """The part of the last 15 minutes' prompt tokens that was loaded from the cache."""
    saved: Saved | None = None
    sizing: Sizing | None = None
    engines: int | None = None
    """Engines that are connected."""


class TenantStatus(Status):
    """What the operator last saw."""
