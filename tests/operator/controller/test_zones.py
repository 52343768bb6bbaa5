from kvcairn_operator.controller.zones import Zones
from kvcairn_operator.kube.catalog import Catalog
from kvcairn_operator.resources.names import Key
from kvcairn_operator.resources.settings import Settings
from tests.operator.conftest import IMAGES


def test_engines_and_a_pools_nodes_are_told_their_zone_once_they_have_a_machine(api, client):
    def add(name, labels, **spec):
        api.put("pods", {"metadata": {"namespace": "team", "name": name, "labels": labels}, "spec": spec})

    def told():
        zones.annotate_zones()
        pods = {name: pod["metadata"] for (plural, _, name), pod in api.objects.items() if plural == "pods"}
        return {
            name: pod["annotations"]["kvcairn.io/zone"] for name, pod in pods.items() if "annotations" in pod
        }

    api.put("nodes", {"metadata": {"name": "east", "labels": {"topology.kubernetes.io/zone": "east-1"}}})
    api.put("nodes", {"metadata": {"name": "nowhere"}})
    for name, mode in [("pool", "Pool"), ("local", "NodeLocal")]:
        api.add_cache(name, mode=mode)
        add(name, Key("team", name).labels("node"), nodeName="east")
    engine = {"kvcairn.io/cache": "pool"}
    add("engine", engine, nodeName="east")
    add("zoneless", engine, nodeName="nowhere")
    add("pending", engine)
    settings = Settings(namespace="system", images=IMAGES)
    (catalog := Catalog(client, settings)).list_caches()
    zones = Zones(client, settings, catalog)
    assert told() == {"pool": "east-1", "engine": "east-1"}
    add("pending", engine, nodeName="east")
    assert told()["pending"] == "east-1"

    requests = []
    api.fault = lambda method, path, query: requests.append((method, path))
    told()
    assert requests == [("GET", "/api/v1/pods")] * 2
