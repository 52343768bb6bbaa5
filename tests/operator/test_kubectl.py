import pytest

from kvcairn_cli.admin import tunnels
from kvcairn_cli.common.options import Failure


def test_a_kubectl_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(tunnels, "_GET_SECONDS", 0.1)
    kubectl = tunnels.Kubectl([])
    kubectl.command = ["sh", "-c", "exec sleep 3600"]
    with pytest.raises(Failure, match="`kubectl get pods` got no answer"):
        kubectl.get("pods")
