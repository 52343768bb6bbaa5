"""Bringing our package into an engine's container, in a way that takes nothing from it."""

from importlib.resources import files

from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.settings import Images

NAME = "kvcairn-package"  # Of the volume, and of the init container that fills it.
FOLDER = "/var/run/kvcairn/package"
ARCHITECTURES = ("amd64", "arm64")

_SITECUSTOMIZE = (files("kvcairn_operator.inject") / "sitecustomize.py").read_text()
# Our image's shell is static, so it runs in an engine's image that has none.
# The package is missing if the engine's image stands in for ours: see `without_our_image`.
_COPY = f"""cd {FOLDER}
printf %s "$SITECUSTOMIZE" >sitecustomize.py
cp -f /bin/sh sh
cp -R /opt/kvcairn-client/. site-packages || echo "kvcairn's package is not in this image"
"""
_IDENTITY = ("runAsUser", "runAsGroup", "runAsNonRoot", "seLinuxOptions", "seccompProfile", "appArmorProfile")


def _resources(engine: Object) -> Object:
    """The engine's own resources.

    They pass any LimitRange that it does, and leave the pod's total and QoS class.
    """
    resources = {
        kind: {name: amounts[name] for name in ("cpu", "memory", "ephemeral-storage") if name in amounts}
        for kind, amounts in engine.get("resources", {}).items()
        if kind != "claims"
    }
    # Whole cores may be pinned, and the engine would inherit them, though its GPU is on another NUMA node.
    cores = str(resources.get("limits", {}).get("cpu", ""))
    if cores.isdecimal() and int(cores) > 1 and str(resources.get("requests", {}).get("cpu")) == cores:
        resources["requests"]["cpu"] = resources["limits"]["cpu"] = f"{int(cores) * 1000 - 1}m"
    return resources


def volume(pod: Object, engines: list[Object], storage_class: str) -> Object:
    """`kubectl drain` refuses a pod with an emptyDir, but not one with an ephemeral claim."""
    spec = pod["spec"]
    has_one = any("emptyDir" in each for each in spec.get("volumes", []))
    can_write = "fsGroup" in spec.get("securityContext", {}) or all(_may_be_root(pod, e) for e in engines)
    if has_one or not (storage_class and can_write):
        return {"emptyDir": {}}
    claim = {
        "storageClassName": storage_class,
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},  # The least that most providers give.
    }
    return {"ephemeral": {"volumeClaimTemplate": {"spec": claim}}}


def _may_be_root(pod: Object, engine: Object) -> bool:
    given = pod["spec"].get("securityContext", {}) | engine.get("securityContext", {})
    return not (given.get("runAsNonRoot") or given.get("runAsUser"))


def _init_container(
    pod: Object, engine: Object, name: str, command: list[str], variables: list[Object]
) -> Object:
    """One of our init containers.

    With the engine's identity and no privilege, it passes any Pod Security level that the engine does.
    """
    own, spec = engine.get("securityContext", {}), pod["spec"]
    is_claim = any(each["name"] == NAME and "ephemeral" in each for each in spec["volumes"])
    if is_claim and "fsGroup" not in spec.get("securityContext", {}) and _may_be_root(pod, engine):
        own = own | {"runAsUser": 0}  # A new file system is root's.
    return {
        "name": name,
        "command": command,
        "workingDir": "/",
        # A CUDA image asks NVIDIA's runtime for every GPU of the machine.
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}, *variables],
        "resources": _resources(engine),
        "securityContext": {field: own[field] for field in _IDENTITY if field in own}
        | {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "volumeMounts": [{"name": NAME, "mountPath": FOLDER}],
    }


def _put_on_path(pod: Object, engine: Object, number: int) -> list[Object]:
    """Put the package on one container's PYTHONPATH. Returns the init container that this needs, if any."""
    own = [variable for variable in engine["env"] if variable["name"] == "PYTHONPATH"][-1:]
    if own and FOLDER in own[0].get("value", "").split(":"):
        return []
    if own and "valueFrom" not in own[0]:
        own[0]["value"] = ":".join(filter(None, [FOLDER, own[0].get("value")]))
        return []
    # Ours replaces a value that cannot be seen from here: the image's, a ConfigMap's or a Secret's.
    # So a container like the engine's writes that to a file, which sitecustomize.py reads.
    saved = f"{FOLDER}/{number}.path"
    engine["env"] = [variable for variable in engine["env"] if variable["name"] != "PYTHONPATH"]
    engine["env"].insert(0, {"name": "PYTHONPATH", "value": f"{FOLDER}:{saved}"})
    command = [f"{FOLDER}/sh", "-c", f'printf %s "$PYTHONPATH" >{saved}']
    same = {field: engine[field] for field in ("image", "imagePullPolicy", "envFrom") if field in engine}
    return [_init_container(pod, engine, f"kvcairn-path-{number}", command, own) | same]


def put_on_paths(pod: Object) -> None:
    """Put the package on the path of each container that has it and would not find it. Changes the pod."""
    for number, engine in enumerate(pod["spec"]["containers"]):
        if any(
            (mount["name"], mount["mountPath"]) == (NAME, FOLDER) for mount in engine.get("volumeMounts", [])
        ):
            first = pod["spec"]["initContainers"]
            for ours in _put_on_path(pod, engine, number):
                first[:] = [each for each in first if not _notes_the_path(each, ours["name"])]
                first.insert([each["name"] for each in first].index(NAME) + 1, ours)


def _notes_the_path(container: Object, name: str) -> bool:
    return bool(container["name"] == name and container.get("command", [])[:1] == [f"{FOLDER}/sh"])


def add_package(pod: Object, engines: list[Object], images: Images) -> None:
    """Add the init container that brings the package. Changes the pod, which must have the volume already."""
    theirs = pod["spec"].get("initContainers", [])
    if any(each["name"] == NAME and _COPY in each.get("command", []) for each in theirs):
        return
    text = {"name": "SITECUSTOMIZE", "value": _SITECUSTOMIZE}
    image = {"image": images.client, "imagePullPolicy": images.pull_policy}
    ours = _init_container(pod, engines[0], NAME, ["/bin/sh", "-ec", _COPY], [text]) | image
    # First, since what an init container asks for is added to that of the sidecars before it.
    pod["spec"]["initContainers"] = [ours, *theirs]
    pulls = pod["spec"].get("imagePullSecrets", [])
    if more := [secret for secret in images.pull_secrets if secret not in pulls]:
        pod["spec"]["imagePullSecrets"] = pulls + more


def without_our_image(pod: Object) -> Object | None:
    """A patch that lets a pod start though our image does not, or None if it has been made.

    Of a pod's init containers only the images can be changed, so the engine's image takes the place of ours.
    """
    spec = pod["spec"]
    engine = next(c for c in spec["containers"] if any(m["name"] == NAME for m in c.get("volumeMounts", [])))
    changed = [c | {"image": engine["image"]} if c["name"] == NAME else c for c in spec["initContainers"]]
    return {"spec": {"initContainers": changed}} if changed != spec["initContainers"] else None
