import json
import socket
import ssl
import urllib.request
from urllib.error import HTTPError

import pytest

import kvcairn
from benchmarks.rig import Wire, certificates
from kvcairn.model.keys import Keys
from kvcairn.protocol import messages as wire
from kvcairn.protocol.dialer import Connection, Dialer
from kvcairn.util.address import parse_address
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, metric, wait_for
from tests.support.clusters import ADMIN, A, B, cli, replace, tenants_file


def raw(node, credential):
    return Connection.open(parse_address(node.address), "", Dialer("", lambda: credential), 30)


def test_another_tenant_cannot_read_find_or_release_a_sequence(node_process, redis, client, tenants):
    node, run = node_process("--tenants", tenants, "--redis", redis.url), Run(100)
    a, b = client(node.address, credential=A), client(node.address, credential=B)
    run.store(a, HYBRID)
    wait_for(lambda: metric(node, "directory_listed") and not metric(node, "redis_queue_sequences"))
    chain, connection = b"".join(Keys(HYBRID.info, run.tokens).chain), raw(node, B)
    with connection.socket, a.match(HYBRID, run.tokens) as hit:
        assert not connection.welcome.offer.arena_token
        # Naming the other tenant changes nothing.
        for in_redis in (False, True):
            assert connection.ask(wire.Match(chain, True, in_redis, tenant="a"), wire.Found) == wire.Found()
        assert not connection.ask(wire.Locate(HYBRID.digest, chain, tenant="a"), wire.Located).hints
        connection.send(wire.Release(hit.ticket.lease))
        connection.ask(wire.Discard(hit.ticket.lease, 0), wire.Done)
        with pytest.raises(kvcairn.LoadFailed):
            b.load(HYBRID, hit.ticket)
        run.check(hit, HYBRID)
    assert run.store(b, HYBRID) == 100
    assert b.stats()["bytes_sent"] == a.stats()["bytes_sent"]  # Nor does a store tell it what is there.
    assert a.stats()["bytes_loaded_shm"] == 0


def test_only_a_node_with_one_tenant_shares_its_memory_and_only_with_that_tenant(
    node_process, client, tenants
):
    assert "one tenant" in cli("node", "--tenants", tenants, "--shared-memory", fails=True)
    replace(tenants, tenants_file().partition("[tenants.b]")[0])
    node, run = node_process("--tenants", tenants, "--shared-memory"), Run(40)
    a, connection = client(node.address, credential=A), raw(node, A)
    assert run.store(a, HYBRID) == run.resumes_at(a, HYBRID) == 40
    assert a.stats()["bytes_loaded_shm"]
    with connection.socket, socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect("\0" + connection.welcome.offer.host_socket)
        stranger.sendall(bytes(16))
        assert socket.recv_fds(stranger, 1, 1)[1] == []
    replace(tenants, tenants_file())
    wait_for(lambda: "one tenant" in "".join(node.log))
    assert client(node.address, credential=B).match(HYBRID, run.tokens).reason == "unauthorized"


@pytest.mark.parametrize("tiers", ["host", "write-through", "write-through-selective"])
def test_a_quota_is_a_limit_and_a_guarantee(node_process, client, tenants, tmp_path, tiers):
    replace(tenants, tenants_file(a_quota=20 * PAGE_BYTES))
    disk = (
        ()
        if tiers == "host"
        else ("--disk", tmp_path / "disk", "--disk-size", "2Mi", "--write-policy", tiers)
    )
    node = node_process("--tenants", tenants, "--host-memory", "1Mi", "--max-checkpoints", 6, *disk)
    a, b, runs = (
        client(node.address, credential=A),
        client(node.address, credential=B),
        [Run(70, s) for s in range(6)],
    )
    for number, run in enumerate(runs):
        assert run.store(a, HYBRID) == 70
        assert {Run(100, 100 * number + seed).store(b, HYBRID) for seed in range(10, 25)} == {100}
    assert [run.resumes_at(a, HYBRID) for run in runs] == [0, 0, 70, 70, 70, 70]
    assert (
        metric(node, "tenant_used_bytes", tenant="a") <= metric(node, "tenant_quota_bytes") == 20 * PAGE_BYTES
    )
    assert Run(400).store(a, ATTENTION) == 320  # Past its quota, the longest prefix is kept.
    replace(tenants, tenants_file(a_quota=5 * PAGE_BYTES))
    wait_for(lambda: metric(node, "tenant_quota_bytes") == 5 * PAGE_BYTES)
    assert Run(400).resumes_at(a, ATTENTION) == 320  # A lower quota may be a mistake.
    assert Run(64, seed=7).store(a, ATTENTION) == 64
    assert metric(node, "tenant_used_bytes", tenant="a") == 20 * PAGE_BYTES  # It no longer grows,
    for seed in range(1000, 1200):  # and others may take what is past it.
        Run(160, seed).store(b, ATTENTION)
        if metric(node, "tenant_used_bytes", tenant="a") == 5 * PAGE_BYTES:
            break
    assert metric(node, "tenant_used_bytes", tenant="a") == 5 * PAGE_BYTES


@pytest.mark.parametrize("with_disk", [False, True])
def test_another_tenant_s_open_hits_cost_a_tenant_nothing_of_its_quota(
    node_process, client, tenants, tmp_path, with_disk
):
    replace(tenants, tenants_file(a_quota=20 * PAGE_BYTES))
    disk = ("--disk", tmp_path / "disk", "--disk-size", "1Mi") if with_disk else ()
    node = node_process("--tenants", tenants, "--host-memory", "1Mi", *disk)
    a, b, runs = (
        client(node.address, credential=A),
        client(node.address, credential=B),
        [Run(64, s) for s in range(5)],
    )
    runs[0].store(a, ATTENTION)
    for run in (Run(16, seed) for seed in range(10, 70)):
        run.store(b, ATTENTION)
        b.match(ATTENTION, run.tokens)  # And never closed.
    assert {run.store(a, ATTENTION) for run in runs} == {run.resumes_at(a, ATTENTION) for run in runs} == {64}


def test_a_pin_keeps_a_prefix_across_a_restart_until_it_ends(nodes, client):
    cluster = nodes(
        1, "--host-memory", "1Mi", "--disk-size", "1Mi", "--write-policy", "write-back", disks=True
    )
    cache, pinned, brief, seeds = client(cluster.address), Run(70), Run(70, seed=1), iter(range(10, 10_000))

    def survivors():
        for _ in range(8):
            Run(160, next(seeds)).store(cache, ATTENTION)
        return [run.resumes_at(cache, HYBRID) for run in (pinned, brief)]

    for run in (pinned, brief):
        run.store(cache, HYBRID)
        assert cache.pin(HYBRID, run.tokens, 600) == 70
    large = Run(160, seed=2)
    large.store(cache, ATTENTION)
    assert cache.pin(ATTENTION, large.tokens, 600) == 0  # That would be more than half.
    assert cache.pin(HYBRID, [1, 2], 600) == 0
    cluster.restart(0)
    assert survivors() == [70, 70]
    cache.pin(HYBRID, brief.tokens, 0.2)
    wait_for(lambda: survivors() == [70, 0])
    assert [cache.unpin(HYBRID, tokens) for tokens in (pinned.tokens[:64], pinned.tokens)] == [False, True]
    assert survivors() == [0, 0]


def test_a_credential_never_crosses_the_wire_and_rotates_with_no_restart(
    node_process, client, tenants, stack, tmp_path
):
    node, run, new, file = (
        node_process("--tenants", tenants),
        Run(40),
        "a-new-credential-of-a",
        tmp_path / "a",
    )
    tap = stack.enter_context(Wire(node.address, record=True))
    file.write_text(A)
    rotating, left_behind = client(tap.address, credential_file=file), client(tap.address, credential=A)
    assert run.store(rotating, HYBRID) == run.resumes_at(left_behind, HYBRID) == 40
    for wrong in ("", "not-anybody's-credential"):
        assert client(node.address, credential=wrong).match(HYBRID, run.tokens).reason == "unauthorized"

    replace(tenants, tenants_file(a=[A, new]))
    wait_for(lambda: run.resumes_at(client(node.address, credential=new), HYBRID))
    replace(file, new + "\n")
    wait_for(lambda: rotating._cluster.peers()[0].dialer.credential() == new)
    replace(tenants, tenants_file(a=[new]))
    wait_for(lambda: left_behind.match(HYBRID, [1]).reason == "unauthorized")
    replace(tenants, tenants_file(a=[new]) + "[oops")
    wait_for(lambda: "keeping what" in "".join(node.log))
    assert run.resumes_at(rotating, HYBRID) == 40
    assert rotating.stats()["matches_unauthorized"] == 0
    assert b"Proof" in tap.seen and A.encode() not in tap.seen and new.encode() not in tap.seen


def locate(node, tokens, credential=None, tls=None):
    headers = {"Authorization": f"Bearer {credential}"} if credential else {}
    request = urllib.request.Request(
        f"{node.url}/v1/locate", json.dumps({"tokens": tokens}).encode(), headers
    )
    with urllib.request.urlopen(
        request, context=tls and ssl.create_default_context(cafile=tls / "ca.pem")
    ) as response:
        return json.load(response)


def test_tls_hides_the_bytes_checks_the_node_and_rotates(
    node_process, client, tenants, tls, stack, tmp_path, caplog
):
    node, run = node_process("--tenants", tenants, *certificates.flags(tls)), Run(3000)
    tap, ca = stack.enter_context(Wire(node.address, record=True)), tls / "ca.pem"
    cache = client(tap.address, credential=A, ca_file=ca)
    assert run.store(cache, HYBRID, copy=False) == run.resumes_at(cache, HYBRID) == 3000
    assert len(tap.seen) > 2 * run.kv.nbytes and run.kv[0, 0, 0, 0].tobytes() not in tap.seen

    assert client(node.address, credential=A).match(HYBRID, [1]).reason == "incompatible"
    other_ca = certificates.issue(tmp_path / "other") / "ca.pem"
    for address, authority in [
        (node.address, other_ca),
        (node.address.replace("127.0.0.1", "localhost"), ca),
    ]:
        assert run.resumes_at(client(address, credential=A, ca_file=authority), HYBRID) == 0
    assert "wants TLS" in caplog.text and "CERTIFICATE_VERIFY_FAILED" in caplog.text

    assert [locate(node, run.tokens, credential, tls)["tokens"] for credential in (A, B)] == [3000, 0]
    with pytest.raises(HTTPError, match="401"):
        locate(node, run.tokens, None, tls)
    with urllib.request.urlopen(f"{node.url}/readyz", context=ssl.create_default_context(cafile=ca)) as ready:
        assert ready.read() == b"ok\n"

    certificates.issue(tls)
    wait_for(lambda: run.resumes_at(client(node.address, credential=A, ca_file=ca), HYBRID))


def test_the_route_for_routers_takes_no_credential_without_tls(node_process, tenants):
    with pytest.raises(HTTPError, match="403"):
        locate(node_process("--tenants", tenants), [1])


def test_administrative_calls_need_their_own_credential(node_process, client, tenants, tmp_path):
    node, run = node_process("--tenants", tenants), Run(40)
    a = client(node.address, credential=A)
    run.store(a, HYBRID)
    (tmp_path / "a").write_text(A)
    for command in (
        ("status", "--cache"),
        ("purge", "--all", "--cache"),
        ("explain", "id", "--cache"),
        ("drain",),
    ):
        assert "administrator" in cli(*command, node.address, "--credential-file", tmp_path / "a", fails=True)
    assert "wants a credential" in cli("status", "--cache", node.address, fails=True)
    assert run.resumes_at(a, HYBRID) == 40


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_a_node_without_credentials_refuses_to_listen_beyond_loopback(flag):
    line = cli("node", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", flag, "0.0.0.0:0", fails=True)
    assert f"{flag} 0.0.0.0:0 is not loopback" in line and "--allow-anonymous" in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (tenants_file(a=["short"]), "shorter than 16"),
        (tenants_file(a=[ADMIN]), "also another's"),
        (tenants_file(a_quota="much"), "'much' is not a size"),
        (tenants_file().replace("credentials", "credential"), "unknown field `credential`"),
        ("[admin", "line 1|end of document"),
        ("", "no credentials"),
    ],
)
def test_a_bad_tenants_file_is_named(tenants, text, message):
    replace(tenants, text)
    (line,) = cli("node", "--tenants", tenants, fails=True).splitlines()
    assert any(words in line for words in message.split("|")) and ADMIN not in line
