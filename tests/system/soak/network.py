"""A bridge in this process's own network namespace, and a namespace on it for each server."""

import subprocess
from pathlib import Path

from benchmarks.rig import wait_for


def _ip(words, launcher=()):
    subprocess.run([*launcher, "ip", *words.split()], check=True)


def make_bridge():
    _ip("link add hub type bridge")
    _ip("address add 10.77.0.1/24 dev hub")
    _ip("link set hub up")


class Host:
    def __init__(self, number):
        self.ip, self._port = f"10.77.0.{number}", f"port{number}"
        # It holds the namespace until its input closes, with this process at the latest.
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        namespace = Path(f"/proc/{self._holder.pid}/ns/net")
        wait_for(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink())
        self.launcher = ["nsenter", f"--net={namespace}"]
        _ip(f"link add {self._port} master hub up type veth peer name eth0 netns {self._holder.pid}")
        for words in (f"address add {self.ip}/24 dev eth0", "link set eth0 up", "link set lo up"):
            _ip(words, self.launcher)

    def cut_off(self):
        """Its packets vanish, and nobody is told."""
        _ip(f"link set {self._port} nomaster")

    def isolate(self):
        """It then reaches the clients, but no other host that is isolated."""
        _ip(f"link set {self._port} type bridge_slave isolated on")

    def restore(self):
        _ip(f"link set {self._port} master hub")
        _ip(f"link set {self._port} type bridge_slave isolated off")
