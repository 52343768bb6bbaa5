"""status, top, doctor, purge, explain, and the route for routers."""

import dataclasses
import json
import shutil
from urllib.error import HTTPError

import pytest

from benchmarks.rig import certificates
from benchmarks.rig.load import Load
from kvcairn_cli.common.processes import start_engine
from kvcairn_cli.common.timing import ask
from tests.engine import models
from tests.node.server.test_tenants import locate
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, metric, wait_for
from tests.support.clusters import A, B, cli


def test_status_finds_the_peers_and_lists_each_engine_once(nodes, client):
    cluster = nodes(3)
    Run(40).store(client(cluster.address, engine="good"), HYBRID)
    client(cluster.address, engine="bad\x1b[2J").announce(level="uncached", why="an unknown layer")
    cluster[2].kill()

    def engines():
        status = cli("status", "--cache", cluster.addresses[0], "--json")
        assert (list(status["nodes"]), list(status["unreachable"])) == (
            cluster.addresses[:2],
            cluster.addresses[2:],
        )
        return [
            (e["engine"][:4], e["version"], e["level"], [s["model"] for s in e["spaces"]])
            for e in status["engines"]
        ]

    wait_for(
        lambda: (
            engines() == [("bad\x1b", "0.1.0", "uncached", []), ("good", "0.1.0", "exact", [HYBRID.model])]
        )
    )
    text = cli("status", "--cache", cluster.addresses[0])
    assert "uncached: an unknown layer" in text and "unreachable" in text and "\x1b" not in text
    assert "no node answered" in cli("status", "--cache", cluster.addresses[2], fails=True)


def test_top_shows_the_traffic_of_the_last_interval(nodes):
    cluster = nodes(1)
    with Load(cluster.address, clients=1) as load:
        wait_for(lambda: all(load.each("hits")))
        (busy,) = cli("top", "--cache", cluster.address, "--json")["nodes"].values()
    (idle,) = cli("top", "--cache", cluster.address, "--interval", 0.2, "--json")["nodes"].values()
    assert busy["loaded_bytes_per_s"] > 0 and busy["asked_tokens_per_s"] > busy["hit_tokens_per_s"] > 0
    assert idle["lookups_per_s"] == 0
    assert cli("top", "--cache", cluster.address, "--interval", 0.1, "--count", 2).count("LOOKUPS/S") == 2


def test_doctor_passes_a_sound_cache_and_names_what_is_wrong(nodes, redis, client, tls):
    cluster = nodes(2, "--redis", redis.url, *certificates.flags(tls))
    access = ("--cache", cluster.address, "--ca-file", tls / "ca.pem")
    wait_for(
        lambda: (
            not any(node["unreachable_peers"] for node in cli("status", *access, "--json")["nodes"].values())
        )
    )
    sound = cli("doctor", *access, "--json")
    assert [f["text"][:15] for f in sound["findings"]] == ["stores, finds a", "its certificate"] * 2

    for space in (HYBRID, dataclasses.replace(HYBRID, page_tokens=32)):
        client(cluster.address, ca_file=tls / "ca.pem").announce(space)
    redis.kill()
    cluster[1].kill()
    causes = ["cannot be used", "cannot use Redis", "cannot reach its peer", "they differ in page_tokens"]
    wait_for(lambda: (text := cli("doctor", *access, fails=True)) and all(cause in text for cause in causes))


@pytest.mark.parametrize(
    ("selector", "purged"),
    [
        (("--model", "test/hybrid"), {"a hybrid", "b hybrid"}),
        (("--tenant", "a"), {"a hybrid", "a attention"}),
        (("--origin", "engine-b"), {"b hybrid", "b attention"}),
        (("--model", "test/attention@1", "--tenant", "b"), {"b attention"}),
    ],
    ids=["model", "tenant", "origin", "both"],
)
def test_a_purge_reaches_every_tier_and_outlives_a_restart(nodes, redis, client, tenants, selector, purged):
    cluster, run = nodes(2, "--redis", redis.url, "--tenants", tenants, disks=True), Run(40)
    caches = {
        name: client(cluster.address, credential=c, engine=f"engine-{name}")
        for name, c in [("a", A), ("b", B)]
    }
    cases = {
        f"{t} {n}": (caches[t], space)
        for t in caches
        for n, space in [("hybrid", HYBRID), ("attention", ATTENTION)]
    }
    for case in cases.values():
        run.store(*case)
    cluster.settle()
    purge = "purge", *selector, "--cache", cluster.address, "--credential-file", tenants.with_name("admin")
    wait_for(lambda: not cluster.total("disk_queue_entries"))
    preview = cli(*purge, "--dry-run", "--json")
    assert {tier: amount["entries"] for tier, amount in preview["tiers"].items()} == dict.fromkeys(
        ["host", "disk", "redis"], 3 * len(purged)
    )
    assert not cluster.total("rules") and {run.resumes_at(*case) for case in cases.values()} == {40}
    result = cli(*purge, "--json")
    assert result["entries"] == result["redis_entries"] == 3 * len(purged)
    assert len(redis.client.keys("kvcairn:1:c:*")) == 3 * (4 - len(purged))
    for _ in range(2):
        assert {name for name, case in cases.items() if not run.resumes_at(*case)} == purged
        for number in range(2):
            cluster.restart(number)
    assert (
        {run.store(*case) for case in cases.values()}
        == {run.resumes_at(*case) for case in cases.values()}
        == {40}
    )


def test_nothing_purged_returns_through_an_absent_node_an_old_disk_or_an_engine(nodes, client, tmp_path):
    cluster, run = nodes(2, disks=True), Run(100)
    alone = client(cluster.addresses[0])
    run.store(alone, HYBRID, 50)
    with alone.match(HYBRID, run.tokens) as hit:
        hit.load()
    cluster[0].kill()
    shutil.copytree(tmp_path / "disk0", tmp_path / "backup")
    assert "was not reached" in cli("purge", "--all", "--cache", cluster.address, fails=True)
    cluster.restart(1)
    cluster.restart(0)
    assert run.resumes_at(alone, HYBRID) == metric(cluster[0], "pages") == 0
    assert run.store(alone, HYBRID, after=hit) == 0
    assert alone.stats()["stores_dropped_purged"] == 1

    # With no peer to tell it, the node remembers by itself, even if its old pages are put back.
    for node in cluster:
        node.kill()
    for name in ("kvcairn-v1.headers", "kvcairn-v1.data"):
        shutil.copy(tmp_path / "backup" / name, tmp_path / "disk0")
    cluster.restart(0)
    assert run.resumes_at(alone, HYBRID) == 0


def test_what_was_computed_on_a_purged_origin_does_not_return_with_a_new_prefix(nodes, redis, client):
    cluster, run = nodes(1, "--redis", redis.url), Run(128)
    bad, other, good = (client(cluster.address, engine=name) for name in ("bad", "other", "good"))
    run.store(bad, ATTENTION, 64)
    with other.match(ATTENTION, run.tokens) as hit:
        hit.load()
    run.store(other, ATTENTION, after=hit)
    cluster.settle()
    for flags in (["--dry-run"], []):
        result = cli("purge", "--origin", "bad", *flags, "--cache", cluster.address, "--json")
        assert result["entries"] == result["redis_entries"] == 8
    run.store(good, ATTENTION, 64)
    assert run.store(other, ATTENTION, after=hit) == 64
    cluster.settle()
    assert run.resumes_at(good, ATTENTION) == 64


def test_a_purge_must_say_what_to_purge():
    assert "say what to purge" in cli("purge", fails=True)
    assert "cannot be empty" in cli("purge", "--model", "m", "--tenant", "", fails=True)


def test_a_model_with_a_typo_is_refused_and_one_that_only_redis_or_an_absent_node_has_is_purged(
    nodes, redis, client
):
    cluster, run = nodes(2, "--redis", redis.url), Run(40)
    with client(cluster.addresses[0], engine="") as cache:
        run.store(cache, HYBRID)
    cluster.settle()
    cluster.restart(0)
    purge = "purge", "--cache", cluster.address, "--model"
    assert "It has: test/hybrid@1" in cli(*purge, "test/hybird", fails=True)
    assert not cluster.total("rules")
    assert [cli(*purge, "test/hybrid", "--json")["redis_entries"] for _ in range(2)] == [3, 0]
    cli(*purge, "on/a-shelf", "--force")
    cluster[1].kill()
    assert "was not reached" in cli(*purge, "on/the-other", fails=True)
    assert metric(cluster[0], "rules", kind="purge") == 3


@pytest.mark.parametrize("directory", [False, True])
def test_explain_names_each_cause(nodes, redis, client, directory):
    flags = ("--redis", redis.url, "--no-redis-tier") if directory else ()
    cluster = nodes(2, "--host-memory", 30 * PAGE_BYTES, "--no-rebalance", *flags)
    cache, first = client(cluster.address, engine="asker"), client(cluster.addresses[0], engine="writer")

    def explain(name, tokens, space=HYBRID):
        cache.match(space, tokens, request_id=name).close()
        (lookup,) = cli("explain", name, "--cache", cluster.addresses[0], "--json")["lookups"]
        assert lookup["cause"] == name.strip()
        return lookup

    old, tiny, run = Run(100, seed=1), Run(5, seed=5), Run(100, seed=2)
    for each in (old, tiny, Run(460, seed=3)):
        each.store(first, HYBRID)
    run.store(first, HYBRID, 40, run="turn-1")
    explain("evicted", old.tokens)
    explain("evicted ", [*tiny.tokens, 1])

    lookup = explain("never_stored", run.tokens)
    assert (lookup["hit_tokens"], lookup["node"], lookup["tier"]) == (40, cluster.addresses[0], "host")
    assert [(s["end"], s["origin"]["run"], s["origin"]["engine"]) for s in lookup["origins"]] == [
        (40, "turn-1", "writer")
    ]
    explain("complete", run.tokens[:40])
    explain("no_state", run.tokens[:39])
    Run(100, seed=4, tokens=run.tokens).store(first, HYBRID)
    explain("another_history", run.tokens[:90])
    other = dataclasses.replace(HYBRID, settings={"rope": 2})
    assert "settings.rope is 2 here and unset there" in explain("space_differs", run.tokens, other)["why"]

    now = cli("explain", "--tokens", json.dumps(run.tokens[:90]), "--cache", cluster.address)
    assert "hit 40 of 90 tokens" in now and "run turn-1, engine writer" in now and "another_history" in now
    assert "no node remembers" in cli("explain", "unknown", "--cache", cluster.address, fails=True)
    elsewhere = Run(100, seed=6)
    elsewhere.store(client(cluster.addresses[1]), HYBRID)
    cluster[1].kill()
    assert cluster.addresses[1] in explain("node_unreachable", elsewhere.tokens)["why"]


def test_a_miss_is_counted_and_listed_with_what_another_node_knows_of_it(nodes, client):
    cluster, run = nodes(2, "--no-rebalance"), Run(64)
    run.store(client(cluster.addresses[1]), ATTENTION)
    Run(32).store(client(cluster.addresses[1]), HYBRID)
    cli("purge", "--model", "test/attention", "--cache", cluster.address)
    client(cluster.addresses[0]).match(ATTENTION, run.tokens).close()
    wait_for(lambda: metric(cluster[0], "misses_total", cause="purged"))
    (miss,) = cli("explain", "--misses", "--cache", cluster.address, "--json")["misses"]
    assert "purged: more was stored" in cli("explain", miss["request_id"], "--cache", cluster.address)
    status = cli("status", "--cache", cluster.address, "--json")
    assert (status["misses"], status["savings"]["misses"]) == ([miss], {"purged": 1})
    ((model, size),) = [(each["model"], each["used_bytes"]) for each in status["models"]]
    assert model == HYBRID.model and size == cluster.total("model_used_bytes") > 2 * 32768


def test_explain_takes_the_id_of_vllms_response(node, connect):
    cache = connect(node, engine="vllm")
    own = [
        "cmpl-a1-0-89abcdef",
        "1_cmpl-a1-1-01234567",
        "cmpl-a1_2-01234567",
        "cmpl-a1-0123abcd",
        "cmpl-a1-0",
    ]
    for name in [*own, "cmpl-a12-0-89abcdef", "chatcmpl-a1-89abcdef"]:
        cache.match(HYBRID, [1], request_id=name).close()
    wait_for(lambda: metric(node, "lookups_total") == 7)
    found = cli("explain", "cmpl-a1", "--cache", node.address, "--json")["lookups"]
    assert {lookup["request_id"] for lookup in found} == set(own)


def test_any_node_tells_a_router_who_holds_the_most_of_a_prefix(nodes, client):
    cluster, run = nodes(3), Run(200)
    run.store(client(cluster.addresses[0], engine="first"), HYBRID, 40)
    second = client(cluster.address, engine="second")
    run.store(client(cluster.addresses[1], engine="second"), HYBRID, 150)
    second.announce(HYBRID)
    for node in cluster:
        answer = wait_for(lambda node=node: (found := locate(node, run.tokens))["tokens"] and found)
        assert (answer["tokens"], answer["node"], answer["engine"]) == (150, cluster.addresses[1], "second")
    assert locate(cluster[2], run.tokens[:100])["engine"] == "first"
    assert locate(cluster[2], [1, 2])["node"] is None
    assert cluster.total("lookups_total") == cluster.total("leases") == 0
    with pytest.raises(HTTPError, match="400"):
        locate(cluster[0], ["text"])


def test_an_engine_is_listed_and_its_prompts_are_explained(nodes, tmp_path):
    cluster, folder, messages = (
        nodes(2),
        models.save("qwen3_5_text", tmp_path / "model"),
        [{"role": "user", "content": "Hi"}],
    )
    (tmp_path / "chat.json").write_text(json.dumps(messages))
    with start_engine(folder, "--cache", cluster.address) as engine:
        answers = [
            ask(engine.url, "/v1/chat/completions", {"messages": messages, "max_tokens": 2}) for _ in range(2)
        ]

        def status():
            return cli("status", "--cache", cluster.address, "--json")

        (listed,) = wait_for(lambda: [each for each in status()["engines"] if each["spaces"]])
        wait_for(lambda: cluster.total("prompt_tokens_total"))
    assert (listed["level"], listed["spaces"][0]["recurrent"]) == ("exact", True)
    savings = status()["savings"]
    assert savings["prompt_tokens"] > savings["loaded_tokens"] == 0  # The second came from its own pool.
    by_id = cli("explain", answers[1].id, "--cache", cluster.address, "--json")
    by_text = cli(
        "explain",
        "--messages",
        tmp_path / "chat.json",
        "--tokenizer",
        folder,
        "--cache",
        cluster.address,
        "--json",
    )
    for (lookup,) in (by_id["lookups"], by_text["lookups"]):
        assert (lookup["cause"], lookup["origins"][-1]["origin"]["run"]) == ("complete", answers[0].id)
