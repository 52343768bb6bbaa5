"""What the chart tells the operator."""

import os
import uuid
from typing import Literal

from pydantic import Field

from kvcairn_operator.resources.models import Object, ResourceModel


def _any_address() -> str:
    """The address that listens everywhere.

    With IPv6 as either of the cluster's families it is `::`, which takes both.
    """
    return "::" if ":" in os.environ.get("POD_IPS", "") else "0.0.0.0"


class Images(ResourceModel):
    """The images that the operator starts."""

    node: str
    cuda_node: str
    client: str
    redis: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: list[Object] = []


class Settings(ResourceModel):
    """The operator's settings."""

    namespace: str  # The operator's own.
    images: Images
    namespaces: list[str] = []  # Those that it serves; all if there are none.
    name: str = "kvcairn-operator"  # Of its Lease, and of the webhook's Secret and configuration.
    selector: str = "app.kubernetes.io/component=operator"  # Its replicas.
    pod: str = Field(default_factory=lambda: os.environ.get("POD_NAME") or str(uuid.uuid4()))
    webhook: bool = False
    package_storage_class: str = ""  # For the volume with our package, in place of an emptyDir.
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    host: str = Field(default_factory=_any_address)  # Where it and the nodes listen.
    http_port: int = 8080
    webhook_port: int = 9443
    workers: int = 8
    resync_seconds: float = 10.0
    request_seconds: float = 20.0
    retry_seconds: float = 5.0  # For a watch that failed.
    lease_seconds: int = 20
    linger_seconds: float = 3.0  # For the Services to drop a replica that stops.
    watch_seconds: int = 60  # The API server takes no fraction.

    def serves(self, namespace: str) -> bool:
        return not self.namespaces or namespace in self.namespaces
