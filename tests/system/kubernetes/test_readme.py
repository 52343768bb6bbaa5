import os
import re
import shutil

import pytest

from tests.system.kubernetes.conftest import SYSTEM
from tests.system.kubernetes.kube import CHECKOUT, REGISTRY, image, run


@pytest.mark.alone
def test_caches_outlive_an_uninstall_and_the_readmes_commands_install_it_again(namespaces, tmp_path):
    old, new = namespaces(), namespaces()
    old.make_cache(wait=False)
    client = old.client()
    client.store(5)
    run("helm", "uninstall", "kvcairn", "--namespace", SYSTEM.name, "--wait")
    assert not SYSTEM.get("deployments") and client.hits(5) == 5
    uids = old.uids()

    section = (CHECKOUT / "README.md").read_text().partition("## Run it on Kubernetes")[2]
    commands = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].replace(
        "registry.example.com/ml", REGISTRY
    )
    kubeconfig = shutil.copy(os.environ["KUBECONFIG"], tmp_path)
    run("kubectl", "--kubeconfig", kubeconfig, "config", "set-context", "--current", "--namespace", new.name)
    # The machines have the images already, so this Docker only says what it was asked.
    shell = ["env", f"KUBECONFIG={kubeconfig}", "DOCKER=echo docker", "MAKEFLAGS=--silent", "sh", "-ec"]
    said = run(*shell, f'cd "$0"\n{commands}', CHECKOUT).stdout.splitlines()
    for target in ("operator", "node", "node-cuda", "engine"):
        assert f"docker build --target {target} --tag {image(target)} ." in said
        assert f"docker push {image(target)}" in said
    client_image = image("client")
    assert (
        f"docker buildx imagetools create --tag {client_image} {client_image}-amd64 {client_image}-arm64"
        in said
    )

    assert new.settled()["ready"] == "2/2"
    new.client().store(1)
    assert old.uids() == uids and client.hits(5) == 5
