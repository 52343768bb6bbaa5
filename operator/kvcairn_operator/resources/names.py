"""Names and labels that the operator's parts, the chart and users agree on."""

from typing import NamedTuple

from kvcairn.util.address import DEFAULT_PORT

GROUP = "kvcairn.io"
VERSION = "v1alpha1"
DEFAULT_TENANT = "default"
HTTP_PORT = 7481
DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
USER = 65532  # The images' user.

# What users put on engine pods.
CACHE_LABEL = f"{GROUP}/cache"
NAMESPACE_LABEL = f"{GROUP}/cache-namespace"
TENANT_LABEL = f"{GROUP}/tenant"
# What the operator puts on engine pods and on a Pool's nodes.
ZONE = f"{GROUP}/zone"
# On a CacheTenant. Each value gives it another credential.
CREDENTIAL_REVISION = f"{GROUP}/credential-revision"
# What the operator puts on all that it makes.
CLUSTER_LABEL = f"{GROUP}/cluster"
# On a Secret in another namespace, where no owner reference can reach.
HOME_LABEL = f"{GROUP}/cluster-namespace"
# On a pod whose Secret has changed.
SECRETS_SEEN = f"{GROUP}/secrets"
# On a volume claim whose storage class the spec named.
NAMED_CLASS = f"{GROUP}/named-class"

OPERATOR_LABELS = {"app.kubernetes.io/name": "kvcairn", "app.kubernetes.io/component": "operator"}
NODE_SELECTOR = f"app.kubernetes.io/component=node,{CLUSTER_LABEL}"  # The nodes of all caches.


class Key(NamedTuple):
    """A CacheCluster's place."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @classmethod
    def from_label(cls, value: str, namespace: str) -> "Key":
        """Read a label's nAME, or NAME.NAMESPACE."""
        name, _, elsewhere = value.partition(".")
        return cls(elsewhere or namespace, name)

    @property
    def host(self) -> str:
        return f"{self.name}.{self.namespace}.svc"

    @property
    def address(self) -> str:
        return f"{self.host}:{DEFAULT_PORT}"

    @property
    def redis(self) -> "Key":
        return Key(self.namespace, f"{self.name}-redis")

    @property
    def nodes_secret(self) -> str:
        return f"{self.name}-nodes"

    @property
    def viewer_secret(self) -> str:
        return f"{self.name}-viewer"

    @property
    def socket_directory(self) -> str:
        """Where a NodeLocal cache has its socket on each machine."""
        return f"/run/kvcairn/{self.namespace}/{self.name}"

    def connection_secret(self, namespace: str, tenant: str = DEFAULT_TENANT) -> str:
        cache = self.name if namespace == self.namespace else f"{self.name}.{self.namespace}"
        return f"{cache}-connection" + ("" if tenant == DEFAULT_TENANT else f".{tenant}")

    def labels(self, component: str) -> dict[str, str]:
        return {
            "app.kubernetes.io/name": "kvcairn",
            "app.kubernetes.io/component": component,
            CLUSTER_LABEL: self.name,
        }

    def selector(self, component: str) -> str:
        return ",".join(f"{label}={value}" for label, value in self.labels(component).items())
