"""The way to a CacheCluster's nodes from outside Kubernetes. kubectl does the work, so any login does."""

import base64
import contextlib
import json
import re
import select
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvcairn.protocol.dialer import Dialer, trusting
from kvcairn.util.address import DEFAULT_PORT, Address
from kvcairn_cli.common.options import Failure
from kvcairn_operator.resources.names import CLUSTER_LABEL, Key

_FORWARD_SECONDS = 30
_GET_SECONDS = 120  # kubectl has no limit of its own, and may wait for a login in a browser.
_LISTING_SECONDS = 5.0


class Kubectl:
    """The user's kubectl, with its flags."""

    def __init__(self, flags: list[str]) -> None:
        self.command = ["kubectl", *flags]
        self.reached: Key | None = None

    def get(self, *what: str) -> Any:
        try:
            done = subprocess.run(
                [*self.command, "get", *what, "--output=json"],
                capture_output=True,
                text=True,
                timeout=_GET_SECONDS,
            )
        except FileNotFoundError as error:
            raise Failure("kubectl is not on the PATH") from error
        except subprocess.TimeoutExpired as error:
            raise Failure(f"`kubectl get {what[0]}` got no answer in {_GET_SECONDS} s") from error
        if done.returncode:
            raise Failure(done.stderr.strip().rpartition("\n")[2])
        return json.loads(done.stdout)

    def _find(self, name: str | None, one_node: bool) -> Key:
        if one_node:
            metadata = self.get("pod", str(name))["metadata"]
            if CLUSTER_LABEL not in metadata.get("labels", {}):
                raise Failure(f"the pod {name} is no cache node")
            return Key(metadata["namespace"], metadata["labels"][CLUSTER_LABEL])
        keys = [
            Key(c["metadata"]["namespace"], c["metadata"]["name"]) for c in self.get("cacheclusters")["items"]
        ]
        if not keys:
            raise Failure("there is no CacheCluster in this namespace; choose another with -n")
        if len(found := [key for key in keys if name in (None, key.name)]) != 1:
            raise Failure(
                f"choose a cache with --cache: this namespace has {', '.join(key.name for key in keys)}"
            )
        return found[0]

    def _access(self, key: Key, read_only: bool) -> tuple[str, str]:
        """A credential, and the authorities for TLS."""
        name, field = (key.viewer_secret, "credential") if read_only else (key.nodes_secret, "admin")
        try:
            data = self.get("secret", name).get("data", {})
        except Failure as error:
            needs = "the read-only credential" if read_only else "the administrator's credential"
            raise Failure(f"this command needs {needs}, from the Secret {name}: {error}") from error
        credential, authorities = (base64.b64decode(data.get(f, "")).decode() for f in (field, "ca.crt"))
        return credential.strip(), authorities

    @contextlib.contextmanager
    def reach(self, name: str | None, one_node: bool, read_only: bool) -> Iterator[tuple[Address, Dialer]]:
        """Open tunnels to a cache's nodes. `name` is a CacheCluster's, or with `one_node` a pod's."""
        key = self.reached = self._find(name, one_node)
        credential, authorities = self._access(key, read_only)
        context = trusting(authorities)
        with contextlib.closing(_Tunnels(self, key, name if one_node else None)) as tunnels:
            if not tunnels.open_all():
                raise Failure(f"no node of {key} is running; see `kubectl describe cachecluster {key.name}`")
            dialer = Dialer(
                "kvcairn-cli",
                lambda: credential,
                lambda: context,
                resolve=tunnels.resolve,
                connect=tunnels.connect,
            )
            yield Address(key.host, DEFAULT_PORT), dialer


class _Tunnel:
    """One `kubectl port-forward`, started again if it has ended."""

    def __init__(self, command: list[str], pod: str) -> None:
        self._command = [*command, "port-forward", "--address=127.0.0.1", f"pod/{pod}", f":{DEFAULT_PORT}"]
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._port = 0
        self._closed = False

    def port(self) -> int:
        with self._lock:
            if self._closed:
                raise ConnectionAbortedError("its pod is gone")
            if not self._process or self._process.poll() is not None:
                self._start()
            return self._port

    def _start(self) -> None:
        with tempfile.TemporaryFile("w+") as errors:
            self._process = process = subprocess.Popen(self._command, stdout=subprocess.PIPE, stderr=errors)
            assert process.stdout
            spoke = select.select([process.stdout], [], [], _FORWARD_SECONDS)[0]
            if not (port := re.search(rb":(\d+) ->", process.stdout.readline() if spoke else b"")):
                process.kill()
                process.wait()
                errors.seek(0)
                raise ConnectionError(errors.read().strip() or "kubectl port-forward did not start")
        self._port = int(port[1])
        # It prints a line for each connection, and would stop once the pipe was full.
        threading.Thread(target=process.communicate, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        if self._process:
            self._process.kill()


class _Tunnels:
    """The tunnels to one cache's nodes, which go by their pods' names."""

    def __init__(self, kubectl: Kubectl, key: Key, only: str | None) -> None:
        self._kubectl, self._key, self._only = kubectl, key, only
        self._tunnels: dict[str, _Tunnel] = {}
        self._listed = 0.0
        self._closed = False

    def open_all(self) -> int:
        pods = self._kubectl.get("pods", f"--selector={self._key.selector('node')}")["items"]
        names = [pod["metadata"]["name"] for pod in pods if pod["status"].get("podIP")]
        old, command = dict(self._tunnels), self._kubectl.command
        self._tunnels = {
            n: old.pop(n) if n in old else _Tunnel(command, n) for n in names if self._only in (None, n)
        }
        for tunnel in [*old.values(), *(self._tunnels.values() if self._closed else ())]:
            tunnel.close()
        with ThreadPoolExecutor(16) as threads:  # One that fails says why when it is used.
            for tunnel in self._tunnels.values():
                threads.submit(tunnel.port)
        self._listed = time.monotonic()
        return len(self._tunnels)

    def resolve(self, _name: Address) -> list[Address]:
        if time.monotonic() > self._listed + _LISTING_SECONDS:
            try:
                self.open_all()
            except (Failure, RuntimeError) as error:  # The latter as the interpreter exits.
                raise OSError(0, str(error)) from error
        return [Address(pod, DEFAULT_PORT) for pod in self._tunnels]

    def connect(self, address: Address, seconds: float) -> socket.socket:
        if not (tunnel := self._tunnels.get(address.host)):
            raise ConnectionAbortedError("its pod is gone")
        return socket.create_connection(("127.0.0.1", tunnel.port()), seconds)

    def close(self) -> None:
        self._closed = True
        for tunnel in self._tunnels.values():
            tunnel.close()
