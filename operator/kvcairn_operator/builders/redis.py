"""The Redis that the operator runs: one process, in memory only, under TLS and a password."""

from kvcairn.util.sizes import parse_size
from kvcairn_operator.builders.cache import DesiredCache, digest
from kvcairn_operator.builders.certificates import Files
from kvcairn_operator.builders.pods import RESTRICTED, common_spec
from kvcairn_operator.builders.secrets import encoded
from kvcairn_operator.builders.templates import laid_over
from kvcairn_operator.resources.models import Object, PodTemplate

KINDS = ("Secret", "Service", "Deployment", "NetworkPolicy")
_PORT = 6379
_USER = 999  # The official image's.
_CONFIG = "/etc/redis-kvcairn"


def objects(cache: DesiredCache, files: Files) -> dict[str, Object]:
    """The objects of the managed Redis, by kind."""
    tier, name, labels = cache.spec.tiers.redis, cache.key.redis.name, cache.key.labels("redis")
    if not (tier and tier.size):
        return {}
    size = parse_size(tier.size)
    own = {name: files[f"redis.{name}"] for name in ("tls.crt", "tls.key")}
    own["redis.conf"] = "\n".join(
        [
            "port 0",
            f"tls-port {_PORT}",
            f"tls-cert-file {_CONFIG}/tls.crt",
            f"tls-key-file {_CONFIG}/tls.key",
            "tls-auth-clients no",
            f"requirepass {files['redis.password']}",
            f"maxmemory {size}",
            "maxmemory-policy allkeys-lru",
            'save ""',
            "",
        ]
    )
    memory = f"{(size * 5 // 4 >> 20) + 128}Mi"  # maxmemory counts neither fragmentation nor all buffers.
    container = {
        "name": "redis",
        "image": cache.settings.images.redis,
        "imagePullPolicy": cache.settings.images.pull_policy,
        "command": ["redis-server", f"{_CONFIG}/redis.conf"],
        "ports": [{"name": "redis", "containerPort": _PORT}],
        "resources": {"requests": {"cpu": "100m", "memory": memory}, "limits": {"memory": memory}},
        "securityContext": RESTRICTED,
        "volumeMounts": [{"name": "config", "mountPath": _CONFIG, "readOnly": True}],
    }
    volumes = [{"name": "config", "secret": {"secretName": name}}]
    template = {
        "metadata": {"labels": labels, "annotations": {"kvcairn.io/config": digest(own)}},
        "spec": common_spec(cache, _USER)
        | {"containers": [container], "volumes": volumes, "nodeSelector": tier.node_selector or {}},
    }
    given = tier.pod_template or PodTemplate()
    template = laid_over(
        template, given.model_copy(update={"tolerations": (tier.tolerations or []) + given.tolerations})
    )
    selector = {"matchLabels": labels}
    from_nodes = {
        "from": [{"podSelector": {"matchLabels": cache.key.labels("node")}}],
        "ports": [{"port": _PORT}],
    }
    specs = {
        "Service": {"selector": labels, "ports": [{"name": "redis", "port": _PORT}]},
        "Deployment": {
            "replicas": 1,
            "strategy": {"type": "Recreate"},
            "selector": selector,
            "template": template,
        },
    }
    if cache.spec.network_policy.enabled:
        specs["NetworkPolicy"] = {
            "podSelector": selector,
            "policyTypes": ["Ingress"],
            "ingress": [from_nodes],
        }
    secret = cache.child("Secret", name, "redis", data=encoded(own))
    return {"Secret": secret} | {
        kind: cache.child(kind, name, "redis", spec=spec) for kind, spec in specs.items()
    }
