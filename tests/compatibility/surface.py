"""Everything that a user's program may rely on, a line each. Running this adds what is new to surface.txt."""

import ast
import dataclasses
import enum
import inspect
import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import typer.main
import yaml
from prometheus_client.registry import Collector

import kvcairn
from kvcairn.util.address import Address
from kvcairn_cli import kubectl, main
from kvcairn_engine import metrics as engine_metrics
from kvcairn_node.config import Config
from kvcairn_node.node import Node
from kvcairn_operator.controller.metrics import OperatorCollector

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("surface.txt")
_MADE_BY_USERS = ("Buffer", "Group", "Layout", "Space")
_INTERNAL_VARIABLES = {"KVCAIRN_OPERATOR", "KVCAIRN_VLLM_IN_A_GROUP", "KVCAIRN_VLLM_STAMP"}


def _text(*patterns):
    return "\n".join(file.read_text() for pattern in patterns for file in sorted(ROOT.glob(pattern)))


def _arguments(name, function):
    """A line for each, so that a new one with a default is an addition."""
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = "by name" if parameter.kind == parameter.KEYWORD_ONLY else f"at {position}"
        default = "required" if parameter.default is parameter.empty else f"= {parameter.default!r}"
        yield f"{name}({parameter.name}) {place} {default}"


def python():
    for name in kvcairn.__all__:
        thing = getattr(kvcairn, name)
        yield from _arguments(name, thing) if name in _MADE_BY_USERS or inspect.isfunction(thing) else [name]
        if inspect.isclass(thing):
            fields = (
                [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
            )
            assigned = re.findall(r"self\.([a-z]\w*)(?::[^=\n]+)? = ", inspect.getsource(thing))
            for member in {*fields, *assigned, *vars(thing)}:
                if not member.startswith("_") or member in ("__enter__", "__exit__"):
                    value = getattr(thing, member, None)
                    is_call = inspect.isroutine(value) and not member.startswith("_")
                    yield from _arguments(f"{name}.{member}", value) if is_call else [f"{name}.{member}"]


def connector():
    """From their source, as they import only beside their engines."""
    for engine in ("vllm", "lmcache"):
        folder = f"connectors/kvcairn_connectors/{engine}"
        yield f"{engine} class " + re.search(r'__all__ = \["(\w+)"\]', _text(f"{folder}/__init__.py"))[1]
        for node in ast.walk(ast.parse(_text(f"{folder}/_settings.py"))):
            if isinstance(node, ast.AnnAssign):
                default = f" = {node.value.value!r}" if isinstance(node.value, ast.Constant) else ""
                yield f"{engine} setting {node.target.id}{default}"
        for flag in re.findall(r'add_argument\(\s*"([\w-]+)"', _text(f"{folder}/__main__.py")):
            yield f"{engine} self-check {flag}"


def command():
    apps = {
        "kvcairn": main.app,
        "kubectl-kvcairn": main.make_app(main.ADMIN_COMMANDS, kubectl._flags_for_help),
    }
    for program, app in apps.items():
        group = typer.main.get_command(app)
        yield from (f"{program} {flag}" for parameter in group.params for flag in parameter.opts)
        for name, each in group.commands.items():
            yield f"{program} {name}"
            for parameter in each.params if program == "kvcairn" else ():
                for flag in [*parameter.opts, *parameter.secondary_opts]:
                    yield f"{program} {name} {flag} " + (
                        "required" if parameter.required else f"= {parameter.default}"
                    )
                for choice in type(parameter.default) if isinstance(parameter.default, enum.Enum) else ():
                    yield f"{program} {name} {parameter.opts[0]} takes {choice}"


def variable():
    sources = _text(
        *(f"{part}/**/*.py" for part in ("client", "cachenode", "connectors", "engine", "operator", "cli"))
    )
    return set(re.findall(r"KVCAIRN_[A-Z_]+", sources)) - _INTERNAL_VARIABLES


def route():
    servers = {"node": "cachenode/*/web.py", "serve": "engine/*/api.py", "route": "engine/*/router.py"}
    for server, file in servers.items():
        yield from (f"{server} {path}" for path in re.findall(r'"(/[a-z][\w/]+\w)"', _text(file)))


def _families(collector: Collector):
    for family in collector.collect():
        if family.name.startswith("kvcairn"):
            yield f"{family.name} {family.type}"
            labels = getattr(family, "_labelnames", None) or getattr(collector, "_labelnames", ())
            yield from (f"{family.name} label {label}" for label in labels)


def metric():
    with tempfile.TemporaryDirectory() as folder:
        config = Config(Address("127.0.0.1", 0), None, 1 << 20, Path(folder), 1 << 20)
        with Node(config).start() as node:
            for registry in (node.services.metrics.registry, engine_metrics.EngineMetrics().registry):
                for collector in list(registry._collector_to_names):
                    yield from _families(collector)
    nothing = SimpleNamespace(
        passes=0, failures=0, ready={}, degraded={}, hit_rates={}, engine_pods=[], stats=dict
    )
    yield from _families(OperatorCollector(nothing, nothing, nothing, lambda: True))
    yield from _families(engine_metrics.ClientCollector(nothing))
    # Those of a node with Redis or a device, and the connector's.
    for name in re.findall(r'\("((?:redis|directory|device)_\w+)", "', _text("cachenode/*/state.py")):
        yield f"kvcairn_{name} gauge"
    for name, labels in re.findall(r'"(\w+)": \(".*", (\[.*\])\),', _text("connectors/*/vllm/_stats.py")):
        yield f"vllm:kvcairn_{name} counter"
        yield from (f"vllm:kvcairn_{name} label {label}" for label in json.loads(labels))


def _fields(path, schema):
    default = f" = {json.dumps(schema['default'])}" if not isinstance(schema.get("default", {}), dict) else ""
    yield f"{path} {schema.get('type', 'any')}{default}"
    yield from (f"{path} takes {choice}" for choice in schema.get("enum", ()))
    yield from (f"{path}.{name} required" for name in schema.get("required", ()))
    for name, inner in schema.get("properties", {}).items():
        yield from _fields(f"{path}.{name}", inner)
    if "items" in schema:
        yield from _fields(f"{path}[]", schema["items"])


def kubernetes():
    for file in (ROOT / "crds").glob("*.yaml"):
        spec = yaml.safe_load(file.read_text())["spec"]
        for version in spec["versions"]:
            yield from _fields(
                f"{version['name']} {spec['names']['kind']}", version["schema"]["openAPIV3Schema"]
            )
    yield from (f"alert {name}" for name in re.findall(r"alert: (\w+)", _text("charts/*/files/alerts.yaml")))
    yield from (f"label {name}" for name in re.findall(r"kvcairn\.io/(?!v1)[\w-]+", _text("docs/*.md")))


def chart(path="", values=None):
    for name, value in (values or yaml.safe_load(_text("charts/kvcairn/values.yaml"))).items():
        yield f"{path}{name}"
        if isinstance(value, dict) and value and name not in ("resources", "labels"):
            yield from chart(f"{path}{name}.", value)


def lines():
    parts = python, connector, command, variable, route, metric, kubernetes, chart
    return {f"{part.__name__}: {line}" for part in parts for line in part()}


if __name__ == "__main__":
    SNAPSHOT.write_text(
        "".join(f"{line}\n" for line in sorted(lines() | set(SNAPSHOT.read_text().splitlines())))
    )
