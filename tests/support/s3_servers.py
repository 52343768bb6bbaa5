"""A real S3 server on loopback, and a relay in front of it that can be slow, throttle or be gone."""

import contextlib
import http.client
import http.server
import json
import os
import secrets
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import botocore.config
import botocore.session
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

from benchmarks.rig import free_port, wait_for
from kvcairn_node.config import S3Config

KEY, SECRET, BUCKET, REGION = "key-of-the-tests", "secret-of-the-tests", "cache", "us-east-1"
_PARTS = "master", "volume", "filer", "s3"
_ONE_VOLUME = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
}


def _flags(folder):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    flags |= {f"{part}.port": free_port() for part in _PARTS}
    flags |= {f"{part}.port.grpc": free_port() for part in _PARTS}
    return flags


@contextlib.contextmanager
def running_s3(folder):
    """A client of a new SeaweedFS that has the bucket. ENVIRONMENT must be set."""
    if not (weed := Path(sys.executable).with_name("weed")).exists():
        pytest.skip("there is no weed; scripts/get_s3.sh fetches it")
    flags = _flags(folder)
    command, port = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())], flags["s3.port"]
    settings = botocore.config.Config(s3={"addressing_style": "path"}, retries={"total_max_attempts": 1})
    client = botocore.session.get_session().create_client(
        "s3", REGION, endpoint_url=f"http://127.0.0.1:{port}", config=settings
    )

    def takes_objects():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(BotoCoreError, ClientError):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            return all(client.put_object(Bucket=BUCKET, Key=key, Body=bytes(1 << 16)) for key in "ab")

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=os.environ | _ONE_VOLUME, stdout=log, stderr=log) as server,
    ):
        try:
            # It waits 15 s for more volume servers, and takes next to no CPU meanwhile.
            wait_for(takes_objects)
            yield client
        finally:
            server.kill()
            for part in _PARTS:  # It cannot be told where to put these.
                Path(f"/tmp/seaweedfs-{part}-grpc-{flags[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


class _Relaying(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        relay = self.server.relay
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        kind = "list" if "list-type" in self.path else self.command.lower()
        relay.requests.append((kind, self.path))
        fault = relay.fault(kind, self.path)
        if fault == "hang":
            relay.released.wait()
        if fault in ("gone", "hang"):
            self.close_connection = True
        elif fault in ("throttle", "deny"):
            status, code = (503, "SlowDown") if fault == "throttle" else (403, "AccessDenied")
            self._answer(status, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())
        elif fault == "nonsense":
            self._answer(200, b"<html>Welcome</html>")
        else:
            self._answer(*self._ask(kind, body), cut=fault == "cut")

    do_GET = do_PUT = do_DELETE = _serve

    def _ask(self, kind, body):
        relay, path = self.server.relay, self.path
        headers = {name: value for name, value in self.headers.items() if name != "Expect" or kind == "put"}
        if kind == "list" and relay.page_size:  # The signature covers the query, so this needs a new one.
            path += "&" + urlencode({"max-keys": relay.page_size})
            request = AWSRequest("GET", f"http://{relay.target}{path}")
            S3SigV4Auth(Credentials(KEY, SECRET), "s3", REGION).add_auth(request)
            headers = dict(request.headers)
        with contextlib.closing(http.client.HTTPConnection(relay.target, timeout=60)) as connection:
            connection.request(self.command, path, body, headers)
            answer = connection.getresponse()
            return answer.status, answer.read()

    def _answer(self, status, body, cut=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut

    def log_message(self, *_):
        pass


class _RelayServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):  # Nodes hang up on it.
            raise


class FaultyS3:
    """One test's prefix in the bucket, behind a relay. `fault` says what becomes of each request."""

    def __init__(self, client):
        self.client, self.prefix = client, f"tests/{secrets.token_hex(8)}"
        self.target = urlsplit(client.meta.endpoint_url).netloc
        self.requests, self.page_size, self.released = [], 0, threading.Event()
        self.heal()

    def __enter__(self):
        self._server = _RelayServer(("127.0.0.1", 0), _Relaying)
        self._server.relay, self.endpoint = self, f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()

    def fail(self, fault, *kinds):
        """Of these kinds of request, or of all: hang, gone, throttle, deny, nonsense or cut."""
        self.fault = lambda kind, _: fault if kind in kinds or not kinds else None

    def heal(self):
        self.fail(None)

    def config(self, size=64 << 20):
        return S3Config(BUCKET, self.prefix, size, self.endpoint, REGION)

    def objects(self, folder="segments"):
        """Their sizes, by key."""
        listing = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{self.prefix}/1/{folder}/")
        return {each["Key"]: each["Size"] for each in listing.get("Contents", ())}

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=bytes(data))

    def delete(self, key):
        self.client.delete_object(Bucket=BUCKET, Key=key)
