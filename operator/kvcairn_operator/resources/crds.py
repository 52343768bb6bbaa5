"""Writes the CustomResourceDefinitions into the directory that it is given."""

import sys
from pathlib import Path
from typing import Any

import yaml

from kvcairn_operator.resources.models import (
    ClusterSpec,
    ClusterStatus,
    Object,
    ResourceModel,
    TenantSpec,
    TenantStatus,
    rules,
)
from kvcairn_operator.resources.names import GROUP, VERSION


def _structural(schema: Object, definitions: Object) -> Object:
    """The schema as a CRD takes it.

    Kubernetes takes no references and no null, and fills in an object's defaults field by field.
    """
    schema = {key: value for key, value in schema.items() if key not in ("title", "$defs")}
    if "anyOf" in schema:
        schema = schema.pop("anyOf")[0] | schema
    if "$ref" in schema:
        schema = definitions[schema.pop("$ref").rpartition("/")[2]] | schema
        schema |= {"default": {}} if schema.get("default") else {}
    if schema.get("default") in (None, [], "") or "default" not in schema:
        schema.pop("default", None)
    schema.pop("title", None)
    if schema.get("additionalProperties") is True:  # A model's extra fields, which are preserved.
        del schema["additionalProperties"]
    for key in ("items", "additionalProperties"):
        if key in schema:
            schema[key] = _structural(schema[key], definitions)
    if "properties" in schema:
        schema["properties"] = {n: _structural(p, definitions) for n, p in schema["properties"].items()}
    return schema


def _schema(model: type[ResourceModel]) -> Object:
    schema = model.model_json_schema()
    return _structural(schema, schema.get("$defs", {}))


def _definition(
    kind: str,
    text: str,
    spec: type[ResourceModel],
    status: type[ResourceModel],
    columns: dict[str, str],
    **subresources: Object,
) -> Object:
    plural = f"{kind.lower()}s"
    printed = [{"name": name, "type": "string", "jsonPath": path} for name, path in columns.items()]
    # The name goes into those of Services and pods, and into label values.
    name_rule = (
        "self.metadata.name.size() <= 40 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
        "the name must start with a letter, and have at most 40 lower-case letters, digits and dashes",
    )
    schema: dict[str, Any] = {
        "type": "object",
        "description": text,
        "required": ["spec"],
        "properties": {"spec": _schema(spec), "status": _schema(status)},
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}} | subresources,
        "additionalPrinterColumns": [
            *printed,
            {"name": "Status", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Ready")].reason'},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ],
        "schema": {"openAPIV3Schema": schema | rules(name_rule)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Uninstalling the chart must not delete every cache.
        "metadata": {"name": f"{plural}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.lower(), "categories": ["kvcairn"]},
            "versions": [version],
        },
    }


def files() -> dict[str, str]:
    definitions = [
        _definition(
            "CacheCluster",
            "A KV cache for LLM engines. A pod joins it with the label kvcairn.io/cache: NAME.",
            ClusterSpec,
            ClusterStatus,
            {
                "Tokens saved": ".status.saved.tokens",
                "GPU time saved": ".status.saved.gpuTime",
                "TTFT hit/miss": ".status.saved.firstToken",
                "Hit rate": ".status.hitRate",
                "Ready": ".status.ready",
                "Used": ".status.used",
                "Health": '.status.conditions[?(@.type=="Degraded")].reason',
            },
            scale={
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        ),
        _definition(
            "CacheTenant",
            "A private share of a CacheCluster. A pod uses it with the label kvcairn.io/tenant: NAME.",
            TenantSpec,
            TenantStatus,
            {"Cache": ".spec.cache", "Used": ".status.used"},
        ),
    ]
    heading = "# Written by `make crds` from operator/kvcairn_operator/resources/models.py.\n"
    return {
        f"{d['spec']['names']['plural']}.yaml": heading + yaml.safe_dump(d, sort_keys=False, width=110)
        for d in definitions
    }


if __name__ == "__main__":
    for name, text in files().items():
        Path(sys.argv[1], name).write_text(text)
