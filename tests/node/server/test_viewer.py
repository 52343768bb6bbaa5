"""A read-only credential shows everything and changes nothing, also through `kubectl kvcairn`."""

import base64
import json
import os
import subprocess
import sys

import pytest

from kvcairn.model.keys import Keys
from kvcairn.protocol import admin_messages
from kvcairn.protocol import messages as wire
from tests.support import HYBRID, Run, metric, wait_for
from tests.support.clusters import ADMIN, A, cli

VIEWER = "viewer-credential-003"
# It has the objects in $OBJECTS, forbids all others, and forwards to the node in $PORT.
KUBECTL = """
import json, os, signal, sys
words = [word for word in sys.argv[1:] if not word.startswith("--")]
if words[0] == "port-forward":
    print(f"Forwarding from 127.0.0.1:{os.environ['PORT']} -> 7480", flush=True)
    signal.pause()
found = json.loads(os.environ["OBJECTS"]).get(" ".join(words[1:]))
print(json.dumps(found)) if found else sys.exit(f"Error from server (Forbidden): {words[-1]}")
"""


@pytest.fixture
def secured(local_node, tenants, connect):
    """With one conversation of tenant a, which has been loaded once."""
    (viewer := tenants.with_name("viewer")).write_text(VIEWER)
    node, run = local_node(tenants=tenants, viewer_credential_file=viewer), Run(40)
    with connect(node, credential=A) as cache:
        run.store(cache, HYBRID)
        with cache.match(HYBRID, run.tokens, request_id="asked") as hit:
            hit.load()
    wait_for(lambda: metric(node, "loaded_tokens_total") == 40)
    return node, run, ("--cache", node.address, "--credential-file", viewer)


def test_a_viewer_explains_a_prompt_and_cannot_load_store_purge_or_drain(secured, connect, tmp_path):
    node, run, access = secured
    assert "hit 40 of 40" in cli("explain", "--tokens", json.dumps(run.tokens), *access)
    assert "read-only" in cli("purge", "--all", *access, fails=True)

    cache, keys = connect(node, credential=VIEWER), Keys(HYBRID.info, run.tokens)
    with connect(node, credential=A).match(HYBRID, run.tokens) as hit:
        lease, (peer,) = hit.ticket.lease, cache._cluster.peers(30)
        for request in [
            wire.Acquire(keys.checkpoint(40), keys.chain[-1], True, tenant="a"),
            wire.Match(b"".join(keys.chain), True, is_use=True, tenant="a"),
            wire.Read(lease, 0, 1, (1, 1), (b"", b"")),
            wire.Borrow([lease], ["shm"]),
            wire.Discard(lease, 0),
            wire.Pin(lease, 60.0),
            wire.Delete(keys.chain[-1], 1 << 60, tenant="a"),
            wire.Outcomes([wire.Outcome("m", loaded_tokens=1)]),
            admin_messages.Purge((admin_messages.Rule(0, order=1 << 60),)),
            admin_messages.Keep((admin_messages.Rule(0, order=1 << 60),)),
            admin_messages.Drain("flush"),
            admin_messages.Record("r"),
        ]:
            with pytest.raises(OSError, match="read-only"):
                peer.ask(request, wire.Done)
        with peer.connection() as connection:
            assert not (connection.welcome.offer.arena_token or connection.welcome.offer.transports)
        assert Run(40, seed=1).store(cache, HYBRID) == 0
        run.check(hit, HYBRID)
    assert (metric(node, "pages"), metric(node, "draining")) == (2, 0)


def test_the_plugin_looks_with_the_viewers_secret_alone_and_doctor_fails_while_degraded(secured, tmp_path):
    node, _, _ = secured
    (kubectl := tmp_path / "kubectl").write_text(f"#!{sys.executable} -S\n{KUBECTL}")
    kubectl.chmod(0o755)
    degraded = {"type": "Degraded", "status": "False", "reason": "EnginesUncached", "message": "ml/llm-0"}
    pod = {"metadata": {"name": "demo-0", "namespace": "ml"}, "status": {"podIP": "127.0.0.1"}}
    pod["metadata"]["labels"] = {"kvcairn.io/cluster": "demo"}
    objects = {
        "cacheclusters": {"items": [{"metadata": {"namespace": "ml", "name": "demo"}}]},
        "cachecluster demo": {"status": {"conditions": [{"type": "Ready", "status": "True"}, degraded]}},
        "pods": {"items": [pod]},
        "pod demo-0": pod,
        "secret demo-viewer": {"data": {"credential": base64.b64encode(VIEWER.encode()).decode()}},
    }

    def plugin(*arguments, code=0):
        command = [sys.executable, "-c", "from kvcairn_cli.kubectl import main; main()", *arguments]
        own = {"PATH": str(tmp_path), "PORT": str(node.address.port), "OBJECTS": json.dumps(objects)}
        done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True, timeout=300)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    status = plugin("status")
    assert status.startswith("Saved in the last") and "100% of 40" in status and "Cache ml/demo" in status
    assert plugin("top", "--interval=0.1").startswith("Saved in the last")
    assert "loaded 40 tokens" in plugin("explain", "asked")
    assert "stores, finds and loads a page" in plugin("doctor")
    degraded["status"] = "True"
    assert "error    demo: EnginesUncached: ml/llm-0" in plugin("doctor", code=1)

    for command in [("purge", "--all"), ("drain", "demo-0"), ("record", str(tmp_path / "trace"))]:
        assert "needs the administrator's credential, from the Secret demo-nodes" in plugin(*command, code=1)
    objects["secret demo-nodes"] = {"data": {"admin": base64.b64encode(ADMIN.encode()).decode()}}
    assert "Would purge 3 pages" in plugin("purge", "--all", "--dry-run")
