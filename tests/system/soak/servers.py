"""What the soak runs against, each server on a host of its own."""

import itertools
import os

import numpy as np

import kvcairn
from benchmarks.rig import Redis, wait_for
from kvcairn.cluster.purging import purge_cluster
from kvcairn.model.keys import Keys
from kvcairn.protocol import admin_messages
from kvcairn.protocol import messages as wire
from kvcairn_cli.common.processes import start_node
from kvcairn_node.index.eviction.hazard import ROWS
from kvcairn_node.index.losses import MAX_OPENINGS
from tests.support import ATTENTION, Run, metric
from tests.support.redis_servers import SERVICE, Sentinel, can_fail_over, follow
from tests.system.soak.network import Host, make_bridge

MIB = 1 << 20
HOST_BYTES, DISK_BYTES = 128 * MIB, 320 * MIB  # The disks are full well before the third quarter.
ADMIN = "the-soak-s-administrator"
CREDENTIALS = {"search": "the-tenant-with-a-quota", "batch": "the-tenant-without-a-quota"}
TENANTS = f"""
[admin]
credentials = ["{ADMIN}"]

[tenants.search]
credentials = ["{CREDENTIALS["search"]}"]
quota = "160Mi"

[tenants.batch]
credentials = ["{CREDENTIALS["batch"]}"]
"""
_TINY = kvcairn.Space("soak/tiny@1", kvcairn.Layout(1, 1, 8, "float16"), page_tokens=32)
_TINY_KV = np.zeros((1, 2, 1, 33, 8), np.float16)
# Above the shortest fault and a busy machine's pauses, so that not every one of those is a failover.
_SENTINEL_SETTINGS = {"down-after-milliseconds": 2000, "failover-timeout": 5000}


class Node:
    def __init__(self, host, folder, *flags):
        self.host, self.address, self.url = host, f"{host.ip}:7480", f"http://{host.ip}:7481"
        flags += ("--host-memory", HOST_BYTES, "--disk", folder / host.ip, "--disk-size", DISK_BYTES)
        self._flags, self.tracebacks = (*flags, "--http", self.url), 0
        self.start()

    def start(self):
        self._child = start_node(*self._flags, listen=self.address, launcher=self.host.launcher)
        self._child.wait_until_listening()
        self.process = self._child.process

    def kill(self):
        self._child.kill()
        self.tracebacks += sum("Traceback" in line for line in self._child.log)
        self._child.log.clear()

    def metric(self, name, **labels):
        return metric(self, name, **labels)

    def state(self):
        with kvcairn.connect(self.address, engine="", timeout=30, credential=ADMIN) as cache:
            (peer,) = cache._cluster.peers(30)
            return peer.ask(admin_messages.Inspect(), admin_messages.NodeState)

    def fill_history(self, credential):
        """It remembers fixed numbers of requests and losses, which would take the whole run to arrive."""
        with kvcairn.connect(self.address, timeout=30, credential=credential) as cache:
            (run := Run(16)).store(cache, ATTENTION)
            (peer,), chain = cache._cluster.peers(30), b"".join(Keys(ATTENTION.info, run.tokens).chain)
            for _ in range(ROWS):
                peer.ask(wire.Match(chain, False, is_use=True), wire.Found)
            for first in range(0, MAX_OPENINGS, 128):
                stores = [cache.store(_TINY, range(n, n + 33), _TINY_KV) for n in range(first, first + 128)]
                assert all(store.result() for store in stores)
        with kvcairn.connect(self.address, timeout=30, credential=ADMIN) as admin:
            assert purge_cluster(admin._cluster, model=_TINY.model).entries


class WatchedRedis:
    """A primary, its replica and three Sentinels. A server that restarts is left to the Sentinels."""

    def __init__(self, stack, folder, hosts):
        self.servers, self._sentinels = [], []
        for host in itertools.islice(hosts, 2):
            flags = "--protected-mode", "no", "--repl-diskless-sync-delay", 0
            server = stack.enter_context(Redis(folder / host.ip, *flags, ip=host.ip, launcher=host.launcher))
            server.host = host
            self.servers.append(server)
        primary, replica = self.servers
        follow(replica, primary)
        for host in itertools.islice(hosts, 3):
            where = {"ip": host.ip, "launcher": host.launcher}
            sentinel = stack.enter_context(
                Sentinel(folder / host.ip, primary, 2, "protected-mode no", **where)
            )
            for setting in _SENTINEL_SETTINGS.items():
                sentinel.client.sentinel_set(SERVICE, *setting)
            self._sentinels.append(sentinel)
        wait_for(self.is_whole)
        addresses = ",".join(f"{sentinel.ip}:{sentinel.port}" for sentinel in self._sentinels)
        self.url = f"redis-sentinel://{addresses}/{SERVICE}"

    def primary(self):
        """The one that most Sentinels name."""
        named = [sentinel.client.sentinel_master(SERVICE)["ip"] for sentinel in self._sentinels]
        return max(self.servers, key=lambda server: named.count(server.ip))

    def is_whole(self):
        primary = self.primary()
        (replica,) = (server.client.info("replication") for server in self.servers if server is not primary)
        follows = (replica.get("master_host"), replica.get("master_link_status")) == (primary.ip, "up")
        return follows and can_fail_over(self._sentinels)


class Servers:
    """`nodes` are a cache with tenants and Redis. They share no memory, so `sharing` is a second cache."""

    def __init__(self, stack, folder):
        def start(host, *flags):
            node = Node(host, folder, *flags)
            stack.callback(node.kill)
            return node

        make_bridge()
        hosts = map(Host, itertools.count(2))
        peers = list(itertools.islice(hosts, 3))
        (shared := folder / "shared").mkdir()
        os.environ["KVCAIRN_SHARED_MEMORY_DIR"] = str(shared)
        self.sharing = start(next(hosts), "--allow-anonymous", "--shared-memory-dir", shared)
        self.redis = WatchedRedis(stack, folder, hosts)
        self._tenants_file = folder / "tenants.toml"
        self.write_tenants(TENANTS)
        flags = ["--tenants", self._tenants_file, "--redis", self.redis.url]
        flags += ["--peers", ",".join(host.ip for host in peers)]
        policies = "write-through", "write-back", "write-through-selective"
        self.nodes = [start(h, *flags, "--write-policy", p) for h, p in zip(peers, policies, strict=True)]
        self.address = ",".join(node.address for node in self.nodes)
        self.all_nodes = [*self.nodes, self.sharing]
        self.never_killed = [self.nodes[0], self.sharing]  # A restart would hide a leak.
        for node in self.never_killed:
            node.fill_history(CREDENTIALS["batch"])

    def write_tenants(self, text):
        (new := self._tenants_file.with_suffix(".new")).write_text(text)
        new.replace(self._tenants_file)
