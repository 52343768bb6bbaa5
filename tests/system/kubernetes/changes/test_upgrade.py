"""From the last release, which scripts/test-cluster unpacks and builds."""

import pytest

from tests.system.kubernetes.conftest import OPERATORS, SYSTEM, helm_uninstall, helm_upgrade
from tests.system.kubernetes.kube import CHART, CHECKOUT, container, image, resource, run, until

CONVERSATIONS = 30
SEARCH = {"kvcairn.io/tenant": "search"}


def declared(ns):
    return {each["metadata"]["uid"]: each["metadata"]["generation"] for each in ns.get("kvcairn")}


def images(ns):
    return {pod["spec"]["containers"][0]["image"] for pod in ns.nodes().values()}


@pytest.mark.alone
@pytest.mark.long
@pytest.mark.timeout(1200)
def test_helm_upgrades_the_last_release_and_what_it_had_on_disks_and_in_redis_is_hit(namespaces):
    disks, redis, old = namespaces(), namespaces(), image("released")
    helm_uninstall()
    try:
        chart = CHECKOUT / "build/test-cluster/released/charts/kvcairn"
        helm_upgrade(f"--set=images.operator={old}", f"--set=images.node={old}", chart=chart)
        disks.make_cache(wait=False, replicas=2, tiers={"disk": {"size": "128Mi"}})
        redis.make_cache(wait=False, replicas=2, tiers={"redis": {"size": "64Mi"}})
        for ns in (disks, redis):
            ns.apply(resource("CacheTenant", "search", {"cache": "demo", "quota": "32Mi"}))
        for ns in (disks, redis):
            ns.says("Ready", "Ready", ("cachetenant", "search"))
            ns.settled()
            released = [container(target="released", command=["sleep", "infinity"])]
            ns.client("old-default", containers=released).store(CONVERSATIONS)
            (engine := ns.client("old-search", labels=SEARCH, containers=released)).store(CONVERSATIONS, 100)
        before = declared(disks), declared(redis)

        with engine.load(1):  # It misses once the protocol has changed, but it does not fail.
            run(
                "helm",
                "upgrade",
                "kvcairn",
                CHART,
                "-n",
                SYSTEM.name,
                "--reset-then-reuse-values",
                "--wait",
                "--set=images.operator=,images.node=",
            )
            until(lambda: images(disks) | images(redis) == {image("node")}, 600)
            disks.settled()
            redis.settled()
        assert [pod["spec"]["containers"][0]["image"] for pod in SYSTEM.pods(OPERATORS)] == [
            image("operator")
        ] * 2
        assert (declared(disks), declared(redis)) == before
        for ns in (disks, redis):
            default, search = ns.client("default"), ns.client("search", labels=SEARCH)
            assert (default.hits(CONVERSATIONS), search.hits(CONVERSATIONS, 100)) == (CONVERSATIONS,) * 2
            assert default.hits(CONVERSATIONS, 100) == 0
    finally:
        helm_upgrade()
