"""Prometheus, the dashboards, and `kubectl kvcairn`."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from tests.system.kubernetes.kube import CHART, CHECKOUT, container, deployment, idle_pod, read, run, until
from tests.system.kubernetes.test_chart import render

ALERTS = (CHART / "files/alerts.yaml").read_text()
ALERT_TESTS = Path(__file__).with_name("alerts.test.yaml").read_text()
SCRAPES = yaml.safe_load((CHECKOUT / "examples/prometheus.yaml").read_text())
TRAFFIC = (Path(__file__).parent / "pods/traffic.py").read_text()
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def traffic(ns):
    """From the pod `client`."""
    command = ["kubectl", "-n", ns.name, "exec", "-i", "client", "--", "python", "-c", TRAFFIC, ""]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        yield
        assert process.poll() is None


def watcher(ns, folder):
    """A flag for a user who may read the Secret demo-viewer, and no other."""
    for number, rule in enumerate(
        [
            ["--verb=get,list", "--resource=pods,cacheclusters.kvcairn.io"],
            ["--verb=get,create", "--resource=pods/portforward"],
            ["--verb=get", "--resource=secrets", "--resource-name=demo-viewer"],
        ]
    ):
        ns.kubectl("create", "role", name := f"watcher-{number}", *rule)
        ns.kubectl("create", "rolebinding", name, f"--role={name}", "--user=watcher")
    config = json.loads(run("kubectl", "config", "view", "--flatten", "--minify", "--output=json").stdout)
    config["users"][0]["user"]["as"] = "watcher"
    (folder / "kubeconfig").write_text(json.dumps(config))
    return f"--kubeconfig={folder / 'kubeconfig'}"


@pytest.fixture
def prometheus(ns):
    config = SCRAPES | {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": ["alerts.yaml"],
    }
    files = {"prometheus.yaml": yaml.safe_dump(config), "alerts.yaml": ALERTS, "test.yaml": ALERT_TESTS}
    run(
        "kubectl",
        "create",
        "clusterrolebinding",
        ns.name,
        "--clusterrole=view",
        f"--serviceaccount={ns.name}:default",
    )
    server = container("prometheus") | {
        "image": "prom/prometheus:v2.34.0",
        "command": ["prometheus", "--config.file=/config/prometheus.yaml", "--storage.tsdb.path=/tmp/data"],
        "readinessProbe": {"httpGet": {"path": "/-/ready", "port": 9090}, "periodSeconds": 1},
        "volumeMounts": [{"name": "config", "mountPath": "/config"}],
    }
    ns.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "prometheus"}, "data": files},
        deployment(
            "prometheus",
            {},
            containers=[server],
            volumes=[{"name": "config", "configMap": {"name": "prometheus"}}],
        ),
    )
    pod = ns.running_pod("prometheus")["metadata"]["name"]

    def query(expression):
        path = f"/api/v1/namespaces/{ns.name}/pods/{pod}:9090/proxy/api/v1/query"
        series = read(path, query=expression)["data"]["result"]
        return [each for each in series if each["value"][1] != "NaN"]

    yield query
    run("kubectl", "delete", "clusterrolebinding", ns.name)


def dashboard_queries(namespace):
    text = (CHART / "files/dashboard.json").read_text()
    values = {"$namespace": namespace, "$cache": ".*", "$__rate_interval": "30s", "$__range": "30s"}
    for variable, value in values.items():
        text = text.replace(variable, value)
    queries = [target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"]]
    assert len(queries) == 27
    return [query for query in queries if "tenant_quota_bytes" not in query]  # This cache has no quota.


def test_prometheus_answers_every_query_and_promtool_passes_the_alerts(ns, prometheus):
    assert (
        "SUCCESS"
        in ns.kubectl(
            "exec", "deployment/prometheus", "--", "promtool", "test", "rules", "/config/test.yaml"
        ).stdout
    )

    ns.make_cache(replicas=2, tiers={"disk": {"size": "128Mi"}, "redis": {"size": "16Mi"}})
    ns.client()
    ns.apply(idle_pod("never-connects", {}))
    until(lambda: len(prometheus(f'kvcairn_pages{{namespace="{ns.name}", cache="demo"}}')) == 2)
    with traffic(ns):
        for query in dashboard_queries(ns.name):
            until(lambda: prometheus(query), 60)  # noqa: B023
        engine = f'namespace="{ns.name}", pod="client", cache_namespace="{ns.name}", cache="demo"'
        assert len(prometheus(f"vllm:kvcairn_loads_total{{{engine}}}")) == 1
    # The alerts' tests made their series up. The tests of devices, engines and S3 look at these three.
    elsewhere = {"kvcairn_device_healthy", "kvcairn_cache_degraded", "kvcairn_s3_up"}
    for name in set(re.findall(r"kvcairn_\w+", ALERTS)) - elsewhere:
        assert prometheus(name), name
    until(lambda: prometheus('ALERTS{alertname="KvcairnEngineNotConnected", engine_pod="never-connects"}'))


def test_the_monitors_select_what_the_tested_scrapes_do():
    rendered = yaml.safe_load_all(render("--set=monitoring.serviceMonitor.enabled=true"))
    specs = {each["kind"]: each.get("spec") for each in rendered if each}
    nodes, engines = SCRAPES["scrape_configs"]

    def values(rules):
        return [list(rule.values()) for rule in rules]

    by_service, by_port, *_, cache = nodes["relabel_configs"]
    (endpoint,) = specs["ServiceMonitor"]["endpoints"]
    assert specs["ServiceMonitor"]["selector"]["matchLabels"] == {
        "app.kubernetes.io/name": by_service["regex"]
    }
    assert endpoint["port"] == by_port["regex"]
    assert values(endpoint["relabelings"]) == values([cache])

    (endpoint,) = specs["PodMonitor"]["podMetricsEndpoints"]
    label = engines["kubernetes_sd_configs"][0]["selectors"][0]["label"]
    assert specs["PodMonitor"]["selector"] == {"matchExpressions": [{"key": label, "operator": "Exists"}]}
    assert specs["PodMonitor"]["namespaceSelector"] == {"any": True}
    assert values(endpoint["relabelings"][:-1]) == values(engines["relabel_configs"][2:])


def check_page(url, cache, node, pod):
    """While traffic.py runs in `pod`. Its model's and its request's names must stay text."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET).new_page(
            viewport={"width": 1360, "height": 760}
        )
        problems, requests = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        expect.set_options(timeout=60_000)
        for selector, text in [
            ("#summary", cache),
            ("#headline", re.compile(r"loaded[1-9].*saved[\d.]+ s.*with a hit50 ms.*without450 ms")),
            ("#savings", re.compile(r"<b>bold</b>default[1-9]")),
            ("#stored", "<b>bold</b>@1"),
            ("#quotas", "default"),
            ("#causes", "never_stored"),
            ("#sizing", "of prompt tokens were loaded"),
            ("#nodes", node),
            ("#engines", pod),
            ("#models ul", re.compile(r"<b>bold</b>[1-9]")),
            ("#tenants ul", re.compile(r"default[1-9]")),
            ("#reasons ul", "never_stored"),
            ("#tiers ul", re.compile(r"host[1-9]\d*%")),
            ("#latency ul", re.compile(r"match[\d.]+ ms")),
            ("#throughput ul", "load tcp"),
            ("#fill ul", "host"),
            ("#evictions ul", "No evictions"),
            ("#errors ul", "No errors"),
        ]:
            expect(page.locator(selector)).to_contain_text(text)
        page.locator("#misses button", has_text="<i>cold</i>&?#").first.click()
        expect(page.locator("#explanation")).to_contain_text(re.compile(r"<i>cold</i>.*never_stored", re.S))
        page.screenshot(path=CHECKOUT / "build/dashboard.png", full_page=True)
        page.fill("#request", "unheard-of")
        page.press("#request", "Enter")
        expect(page.locator("#explanation")).to_contain_text("no node remembers")
        assert not page.locator("td b, td i, pre b, pre i").count()
        assert not problems and all(request.startswith(url) for request in requests)
        assert page.request.get(url, headers={"Host": "elsewhere.example"}).status == 403
        assert page.request.post(f"{url}data").status == 501


@pytest.mark.alone
def test_every_kubectl_command_works_from_outside_and_those_that_look_need_only_the_viewer(ns, tmp_path):
    assert "no CacheCluster in this namespace" in ns.plugin("status", check=False).stderr
    ns.make_cache(replicas=2)
    viewer, client = watcher(ns, tmp_path), ns.client()
    client.store(15)
    assert client.hits(20) == 15
    assert "demo-1:7480" in ns.plugin("status", viewer).stdout
    assert "LOOKUPS/S" in ns.plugin("top", "--interval=0.1", viewer).stdout
    assert json.loads(ns.plugin("explain", "request-3", "--json", viewer).stdout)["lookups"]
    doctor = ns.plugin("doctor", viewer, check=False)
    if "timed out" in doctor.stdout:  # Its trial has 2 s, which a node can miss on a busy machine.
        doctor = ns.plugin("doctor", viewer, check=False)
    assert (doctor.returncode, doctor.stdout.count("stores, finds and loads a page")) == (0, 2), doctor
    assert "this namespace has demo" in ns.plugin("status", "--cache=other", check=False).stderr
    assert "the administrator's credential" in ns.plugin("purge", "--all", viewer, check=False).stderr

    command = ["kubectl", "kvcairn", "-n", ns.name, "dashboard", viewer]
    with traffic(ns), subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dashboard:
        try:
            url = re.search(r"http://127.0.0.1:\d+/", dashboard.stdout.readline())[0]
            check_page(url, f"{ns.name}/demo", "demo-1:7480", "client")
            dashboard.terminate()
            assert dashboard.wait(60) in (0, 128 + signal.SIGTERM)
        finally:
            dashboard.kill()

    assert "takes no writes" in ns.plugin("drain", "demo-1").stdout
    assert "demo-1" in ns.says("Degraded", "NodeDrained")["message"]
    doctor = ns.plugin("doctor", viewer, check=False)
    assert doctor.returncode == 1 and "error    demo: NodeDrained" in doctor.stdout
    assert "takes writes again" in ns.plugin("drain", "demo-1", "--cancel").stdout
    assert "from 2 nodes" in ns.plugin("purge", "--all").stdout
    assert client.hits(15) == 0
