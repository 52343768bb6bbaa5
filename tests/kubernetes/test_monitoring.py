"""Prometheus, the dashboards, and `kubectl kvcairn`."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from tests.kubernetes.kube import CHART, CHECKOUT, container, deployment, idle_pod, read, run, until
from tests.kubernetes.test_chart import render

ALERTS = (CHART / "files/alerts.yaml").read_text()
ALERT_TESTS = Path(__file__).with_name("alerts.test.yaml").read_text()
SCRAPES = yaml.safe_load((CHECKOUT / "examples/prometheus.yaml").read_text())
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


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


def test_prometheus_answers_every_query_and_promtool_passes_the_alerts(ns, prometheus):
    assert (
        "SUCCESS"
        in ns.kubectl(
            "exec", "deployment/prometheus", "--", "promtool", "test", "rules", "/config/test.yaml"
        ).stdout
    )
    assert set(re.findall(r"alert: (\w+)", ALERTS)) == set(re.findall(r"alertname: (\w+)", ALERT_TESTS))

    ns.make_cache(replicas=2, tiers={"disk": {"size": "128Mi"}, "redis": {"size": "16Mi"}})
    client = ns.client()
    ns.apply(idle_pod("never-connects", {}))
    until(lambda: len(prometheus(f'kvcairn_pages{{namespace="{ns.name}", cache="demo"}}')) == 2)
    client.store(20)
    dashboard = json.loads((CHART / "files/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) == 15
    with client.load(40):
        for query in queries:
            for variable, value in {"$namespace": ns.name, "$cache": ".*", "$__rate_interval": "30s"}.items():
                query = query.replace(variable, value)
            until(lambda: prometheus(query), 60)  # noqa: B023
    # The alerts' tests made their series up. That of a GPU is looked at in test_device_tier.py.
    for name in set(re.findall(r"kvcairn_\w+", ALERTS)) - {"kvcairn_device_healthy"}:
        assert prometheus(name), name
    until(lambda: prometheus('ALERTS{alertname="KvcairnEngineNotConnected", engine_pod="never-connects"}'))


def test_the_service_monitor_selects_what_the_tested_scrape_does():
    (monitor,) = (
        r["spec"]
        for r in yaml.safe_load_all(render("--set=monitoring.serviceMonitor.enabled=true"))
        if r and r["kind"] == "ServiceMonitor"
    )
    by_service, by_port, *_, cache = SCRAPES["scrape_configs"][0]["relabel_configs"]
    (endpoint,) = monitor["endpoints"]
    assert monitor["selector"] == {"matchLabels": {"app.kubernetes.io/name": by_service["regex"]}}
    assert endpoint["port"] == by_port["regex"]
    assert [list(rule.values()) for rule in endpoint["relabelings"]] == [list(cache.values())]


def check_page(url, client):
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
        with client.load(20):
            for selector, text in [
                ("#nodes", "demo-1:7480"),
                ("#engines", "client"),
                ("#tiers ul", re.compile(r"host[1-9]\d*%")),
                ("#tenants ul", re.compile(r"default[1-9]\d*%")),
                ("#reasons ul", "not_stored"),
                ("#latency ul", re.compile(r"match[\d.]+ ms")),
                ("#throughput ul", "load tcp"),
                ("#fill ul", "host"),
                ("#evictions ul", "No evictions"),
                ("#errors ul", "No errors"),
            ]:
                expect(page.locator(selector)).to_contain_text(text)
            page.wait_for_function(
                "() => document.querySelector('#tiers path').getAttribute('d').split('L').length > 4"
            )
            page.screenshot(path=CHECKOUT / "build/dashboard.png")
        assert not problems and all(request.startswith(url) for request in requests)
        assert page.request.get(url, headers={"Host": "elsewhere.example"}).status == 403
        assert page.request.post(f"{url}data").status == 501


@pytest.mark.alone
def test_every_kubectl_command_works_from_outside_the_cluster(ns):
    assert "no CacheCluster in this namespace" in ns.plugin("status", check=False).stderr
    ns.make_cache(replicas=2)
    client = ns.client()
    client.store(15)
    assert client.hits(20) == 15
    assert "demo-1:7480" in ns.plugin("status").stdout
    assert "LOOKUPS/S" in ns.plugin("top", "--interval=0.1").stdout
    assert json.loads(ns.plugin("explain", "request-3", "--json").stdout)["lookups"]
    doctor = ns.plugin("doctor", check=False)
    if "timed out" in doctor.stdout:  # Its trial has 2 s, which a node can miss on a busy machine.
        doctor = ns.plugin("doctor", check=False)
    assert (doctor.returncode, doctor.stdout.count("stores, finds and loads a page")) == (0, 2), doctor
    assert "this namespace has demo" in ns.plugin("status", "--cache=other", check=False).stderr

    command = ["kubectl", "kvcairn", "-n", ns.name, "dashboard"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dashboard:
        try:
            check_page(re.search(r"http://127.0.0.1:\d+/", dashboard.stdout.readline())[0], client)
            dashboard.terminate()
            assert dashboard.wait(60) in (0, 128 + signal.SIGTERM)
        finally:
            dashboard.kill()

    assert "takes no writes" in ns.plugin("drain", "demo-1").stdout
    assert "demo-1" in ns.says("Degraded", "NodeDrained")["message"]
    assert "takes writes again" in ns.plugin("drain", "demo-1", "--cancel").stdout
    assert "from 2 nodes" in ns.plugin("purge", "--all").stdout
    assert client.hits(15) == 0
