"""Runs a pod's containers as local processes, with the command and the variables that a kubelet would give.

There are no mounts. Each volume is a folder, and its mount path is replaced with that wherever it is written.
"""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Image:
    variables: dict = field(default_factory=dict)
    entry_point: list = field(default_factory=list)
    paths: dict = field(default_factory=dict)  # Where its files and folders really are.


def _expanded(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


class Kubelet:
    def __init__(self, pod, folder, images, config_maps=None):
        self.pod, self._folder, self._images, self._config_maps = pod, Path(folder), images, config_maps or {}
        self._folder.mkdir(exist_ok=True)
        for volume in pod["spec"].get("volumes", []):
            (self._folder / volume["name"]).mkdir()

    def _value(self, variable, variables):
        source = variable.get("valueFrom")
        if not source:
            return _expanded(variable.get("value", ""), variables)
        if reference := source.get("configMapKeyRef"):
            return self._config_maps.get(reference["name"], {}).get(reference["key"])
        path, metadata = source["fieldRef"]["fieldPath"], self.pod["metadata"]
        if label := re.fullmatch(r"metadata\.labels\['(.*)'\]", path):
            return metadata["labels"][label[1]]
        return {"metadata.name": metadata["name"], "status.podIP": "127.0.0.1"}[path]

    def process(self, container):
        """Its command and its variables."""
        image, variables = self._images[container["image"]], {}
        mounts = container.get("volumeMounts", [])
        paths = image.paths | {mount["mountPath"]: self._folder / mount["name"] for mount in mounts}
        pattern = "|".join(map(re.escape, sorted(paths, key=len, reverse=True))) or "(?!)"

        def placed(text):
            return re.sub(rf"(?<![\w/.])({pattern})(?![\w-])", lambda found: str(paths[found[1]]), text)

        for volume in self.pod["spec"].get("volumes", []):
            if "configMap" in volume and any(mount["name"] == volume["name"] for mount in mounts):
                for name, text in self._config_maps[volume["configMap"]["name"]].items():
                    (file := self._folder / volume["name"] / name).write_text(placed(text))
                    file.chmod(volume["configMap"].get("defaultMode", 0o644))
        for source in container.get("envFrom", []):
            variables |= self._config_maps[source["configMapRef"]["name"]]
        for variable in container.get("env", []):
            if (value := self._value(variable, variables)) is not None:
                variables[variable["name"]] = value
        words = [*container.get("command", image.entry_point), *container.get("args", [])]
        command = [placed(_expanded(word, variables)) for word in words]
        return command, {name: placed(value) for name, value in (image.variables | variables).items()}

    def run(self, container):
        command, variables = self.process(container)
        done = subprocess.run(
            command, env=variables, cwd=self._folder, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, f"{container['name']} has stopped: {done.stdout}{done.stderr}"
        return done

    def initialize(self):
        for container in self.pod["spec"].get("initContainers", []):
            if container.get("restartPolicy") != "Always":
                self.run(container)
