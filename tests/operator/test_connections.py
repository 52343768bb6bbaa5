"""The connection Secrets of a cache that many namespaces use."""

import pytest

from kvcairn_operator.controller.reconcile import Reconciler
from kvcairn_operator.resources.names import Key
from kvcairn_operator.resources.settings import Settings
from tests.operator.conftest import IMAGES

NAMESPACES = [f"app-{number}" for number in range(49)]


@pytest.fixture
def one_pass(api, client):
    """It returns the namespaces whose Secret it has read."""
    reconciler = Reconciler(client, Settings(namespace="system", images=IMAGES))

    def one_pass():
        reads = []
        api.fault = lambda method, path, query: reads.extend([path] * (method == "GET"))
        reconciler.reconcile(Key("team", "demo"))
        return [path.split("/")[4] for path in reads if path.endswith("-connection")]

    api.add_cache("demo", engineNamespaces=NAMESPACES)
    assert len(one_pass()) == 50
    return one_pass


def secrets(api):
    return {where: each["data"] for (_, where, name), each in api.objects.items() if "-connection" in name}


def test_a_pass_reads_a_few_in_turn_and_so_repairs_each(api, one_pass):
    before = secrets(api)
    for namespace in NAMESPACES:
        del api.objects["secrets", namespace, "demo.team-connection"]
    assert [len(one_pass()) for _ in range(10)] == [5] * 10
    assert secrets(api) == before


def test_a_change_reaches_all_in_one_pass(api, one_pass):
    api.add_cache("demo", engineNamespaces=NAMESPACES, tls={"enabled": False})
    del api.objects["secrets", "team", "demo-nodes"]  # So there is no overlap to wait for.
    one_pass()
    assert [data["ca.crt"] for data in secrets(api).values()] == [""] * 50


def test_a_namespace_that_is_let_in_again_has_its_secret_at_once(api, one_pass):
    for namespaces in (NAMESPACES[:-1], NAMESPACES):
        api.add_cache("demo", engineNamespaces=namespaces)
        one_pass()
        assert secrets(api).keys() == {"team", *namespaces}
