"""Real Redis servers as people run them: with replicas, under Sentinels, and as a Cluster.

`options` are those of `Redis`: password, tls and program. Each server ends with the `stack`.
"""

import sys
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from benchmarks.rig import Redis, free_port, wait_for

SERVICE = "cache"
HAS_VALKEY = Path(sys.executable).with_name("valkey-server").exists()
_SLOTS = 16384
_SECONDS_TO_FAIL = 0.5


def _server(stack, folder, *flags, **options):
    """One that can have replicas, or become one."""
    flags += ("--repl-diskless-sync-delay", 0)
    flags += ("--masterauth", options["password"]) if options.get("password") else ()
    flags += ("--tls-replication", "yes") if options.get("tls") else ()
    return stack.enter_context(Redis(folder, *flags, **options))


def _wait_until_following(replica):
    wait_for(lambda: replica.client.info("replication").get("master_link_status") == "up")


def follow(replica, primary):
    replica.client.replicaof(primary.ip, primary.port)
    _wait_until_following(replica)


def catch_up(replica, primary):
    offset = primary.client.info("replication")["master_repl_offset"]
    wait_for(lambda: replica.client.info("replication")["master_repl_offset"] >= offset)


def promote(replica):
    replica.client.replicaof("NO", "ONE")


def replicated(stack, folder, *flags, **options):
    """A primary and its replica."""
    primary, replica = (_server(stack, folder / name, *flags, **options) for name in ("primary", "replica"))
    follow(replica, primary)
    return primary, replica


class Sentinel(Redis):
    """It watches `primary` as SERVICE. `lines` go into its configuration."""

    def __init__(
        self,
        folder,
        primary,
        quorum,
        *lines,
        password=None,
        primary_password=None,
        tls=None,
        ip="127.0.0.1",
        launcher=(),
    ):
        self.ip, self.port = ip, free_port()
        lines += (f"bind {ip}", f"dir {folder}", f"port {0 if tls else self.port}")
        lines += (f"sentinel monitor {SERVICE} {primary.ip} {primary.port} {quorum}",)
        lines += (f"sentinel down-after-milliseconds {SERVICE} {1000 * _SECONDS_TO_FAIL:.0f}",)
        lines += (f"sentinel failover-timeout {SERVICE} 2000",)
        lines += (f"sentinel auth-pass {SERVICE} {primary_password}",) if primary_password else ()
        lines += (f'requirepass "{password}"',) if password else ()
        if tls:
            lines += (f"tls-port {self.port}", "tls-replication yes", "tls-auth-clients no")
            lines += (f"tls-cert-file {tls}/cert.pem", f"tls-key-file {tls}/key.pem")
            lines += (f"tls-ca-cert-file {tls}/ca.pem",)
        folder.mkdir(parents=True)
        (folder / "sentinel.conf").write_text("\n".join(lines) + "\n")
        self._command = [
            *launcher,
            Path(sys.executable).with_name("redis-server"),
            folder / "sentinel.conf",
            "--sentinel",
        ]
        secure = {"ssl": True, "ssl_ca_certs": str(tls / "ca.pem")} if tls else {}
        self.client = redis.Redis(
            ip, self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 0), **secure
        )
        self.start()


def sentinels(stack, folder, primary, count, *lines, **options):
    """Ready to fail over to the replica that `primary` has."""
    started = [
        stack.enter_context(Sentinel(folder / f"sentinel{n}", primary, count // 2 + 1, *lines, **options))
        for n in range(count)
    ]
    wait_for(lambda: can_fail_over(started))
    return started


def can_fail_over(sentinels):
    def is_ready(client):
        knows_others = client.sentinel_master(SERVICE)["num-other-sentinels"] == len(sentinels) - 1
        return knows_others and any(r["master-link-status"] == "ok" for r in client.sentinel_slaves(SERVICE))

    return all(is_ready(sentinel.client) for sentinel in sentinels)


def sharded(stack, folder, primaries=3, replicas=0, **options):
    """A Cluster's primaries, and then a replica for each of the first `replicas` of them."""
    servers, buses = [], [free_port() for _ in range(primaries + replicas)]
    for number, bus in enumerate(buses):
        flags = ("--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-replica-validity-factor", 0)
        flags += ("--cluster-node-timeout", int(2000 * _SECONDS_TO_FAIL)) if replicas else ()
        servers.append(server := _server(stack, folder / f"shard{number}", *flags, **options))
        server.client.execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
        if number < primaries:
            first, end = (_SLOTS * n // primaries for n in (number, number + 1))
            server.client.execute_command("CLUSTER ADDSLOTSRANGE", first, end - 1)
        for other, other_bus in zip(servers[:-1], buses, strict=False):
            server.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, other_bus)

    def known_to(server):
        return server.client.execute_command("CLUSTER NODES").values()

    wait_for(lambda: all(s.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for s in servers))
    for primary, replica in zip(servers, servers[primaries:], strict=False):
        replica.client.execute_command("CLUSTER REPLICATE", primary.client.execute_command("CLUSTER MYID"))
        _wait_until_following(replica)
    wait_for(lambda: all(sum("slave" in n["flags"] for n in known_to(s)) == replicas for s in servers))
    return servers
