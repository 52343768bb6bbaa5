"""The webhook's certificate. The chart cannot make one, as its output must be the same every time.

Every replica keeps it, under the Secret's version, so that each can be ready before there is a leader.
"""

import os
import ssl
from datetime import UTC, datetime

from kvcairn_operator.builders import certificates
from kvcairn_operator.builders.secrets import encoded, files_of
from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.resources.names import Key
from kvcairn_operator.resources.settings import Settings


class WebhookCertificate:
    """Keeps the webhook's certificate valid, and trusted by the API server."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.trusted = False  # The API server has been given our authority.
        self._api, self._settings = api, settings
        self._serving = ""

    def keep_certificate(self) -> None:
        api, name, namespace = self._api, self._settings.name, self._settings.namespace
        secret = api.get("Secret", namespace, name)
        configuration = api.get("MutatingWebhookConfiguration", "", f"{name}.{namespace}")
        if not (secret and configuration):
            raise ApiError(
                404, "the chart's Secret or MutatingWebhookConfiguration for the webhook is missing"
            )
        # For any of the Services in front of the replicas.
        files = certificates.renewed(files_of(secret), Key(namespace, "*").host, datetime.now(UTC))
        if files != files_of(secret):
            api.replace(secret | {"data": encoded(files)})
        if files["tls.crt"] != self._serving:
            with open(os.memfd_create("certificate"), "w") as both:  # ssl reads only from a path.
                print(files["tls.crt"], files["tls.key"], sep="\n", file=both, flush=True)
                self.context.load_cert_chain(f"/proc/self/fd/{both.fileno()}")
            self._serving = files["tls.crt"]
        bundle = encoded(files)["ca.crt"]
        if any(hook["clientConfig"].get("caBundle") != bundle for hook in configuration["webhooks"]):
            for hook in configuration["webhooks"]:
                hook["clientConfig"]["caBundle"] = bundle
            api.replace(configuration)  # To apply would make us an owner of webhooks that a chart removes.
        self.trusted = True
