"""Which of a pod's containers is the engine. Whether it can be cached, the engine decides itself."""

import re

from kvcairn_operator.resources.models import Object

_ACCELERATOR = re.compile(r"/.*(gpu|tpu|npu|xpu|mig-|gaudi|neuron|ascend)", re.IGNORECASE)
_STARTS_ONE = re.compile(
    r"\b(vllm|sglang)\s+serve\b|\bvllm\.entrypoints\.|\bsglang\.launch_server\b|\bray\s+start\b"
)
_USUAL_NAMES = ("vllm", "sglang", "kserve-container", "main")


def command_line(container: Object) -> str:
    return " ".join([*container.get("command", []), *container.get("args", [])])


def has_accelerator(container: Object) -> bool:
    resources = container.get("resources", {})
    return bool(resources.get("claims")) or any(map(_ACCELERATOR.search, resources.get("limits", {})))


def _shows_an_engine(container: Object) -> bool:
    is_entry_point = "vllm-openai" in container.get("image", "") and not container.get("command")
    return is_entry_point or bool(_STARTS_ONE.search(command_line(container)))


def likely_engines(pod: Object) -> list[Object]:
    """The containers that may be the engine: as few as may be, since they get the cache's credential."""
    containers = pod["spec"]["containers"]
    accelerated = list(filter(has_accelerator, containers))
    candidates = accelerated or containers
    default = pod["metadata"].get("annotations", {}).get("kubectl.kubernetes.io/default-container")
    return (
        list(filter(_shows_an_engine, candidates))
        or [container for container in candidates if container["name"] == default]
        or [container for container in candidates if container["name"] in _USUAL_NAMES][:1]
        or accelerated
        or containers[:1]
    )
