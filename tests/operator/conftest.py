import json
from datetime import UTC, datetime

import kubernetes
import pytest

from kvcairn_operator.builders.cache import DesiredCache
from kvcairn_operator.kube.api import Api
from kvcairn_operator.resources.models import ClusterSpec
from kvcairn_operator.resources.names import Key
from kvcairn_operator.resources.settings import Images, Settings
from tests.operator.fakes.fake_api import FakeApi

NOW = datetime.now(UTC).replace(microsecond=0)
IMAGES = Images(node="node:1", cuda_node="cuda:1", client="client:1", redis="redis:7")


def spec_with(**fields):
    return ClusterSpec.model_validate(fields | {"tiers": {"host": {"size": "1Gi"}} | fields.get("tiers", {})})


def cache_with(tenants=(), **fields):
    settings = Settings(namespace="system", images=IMAGES)
    return DesiredCache(Key("team", "demo"), "uid-1", spec_with(**fields), settings, list(tenants))


@pytest.fixture
def api(stack):
    server = FakeApi()
    stack.callback(server.close)
    return server


@pytest.fixture
def write_kubeconfig(api, tmp_path):
    def write(token):
        config = {
            "current-context": "fake",
            "contexts": [{"name": "fake", "context": {"cluster": "fake", "user": "fake"}}],
            "clusters": [{"name": "fake", "cluster": {"server": f"http://127.0.0.1:{api.server_port}"}}],
            "users": [{"name": "fake", "user": {"token": token}}],
        }
        (tmp_path / "new").write_text(json.dumps(config))
        (tmp_path / "new").replace(tmp_path / "kubeconfig")

    write(api.token)
    return write


@pytest.fixture
def client(write_kubeconfig, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(
        kubernetes.config.kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(tmp_path / "kubeconfig")
    )
    return Api(30)
