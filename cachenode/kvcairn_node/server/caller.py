"""The client on one connection, as the handlers see it."""

from contextlib import ExitStack
from dataclasses import dataclass

from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import Channel
from kvcairn_node.index.quotas.shares import scope_of, scoped
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.server.services import Services
from kvcairn_node.server.tenants import Identity

# How long a client may take over its side of an exchange, beyond the time for the bytes.
CLIENT_SECONDS = 10.0
_STRIPED_BYTES = 512 << 20, 4 << 30


@dataclass
class Caller:
    """The client on one connection, with who it is and the node that it has reached."""

    node: Services
    channel: Channel
    metrics: NodeMetrics
    identity: Identity
    held: ExitStack  # Until the connection ends.
    engine: str = ""
    is_probe: bool = False

    def reply(self, message: wire.Message, bulk_bytes: int = 0) -> None:
        self.channel.allow(CLIENT_SECONDS, bulk_bytes)
        self.channel.send(message)

    @property
    def batch_bytes(self) -> int:
        """Between batches a stripe's lanes stand still, so it gets what it can move in a second."""
        (least, most), stripe = _STRIPED_BYTES, self.channel.stripe
        return min(most, max(least, int(stripe.speed))) if stripe else wire.BATCH_BYTES

    def stripe_for(self, size: int) -> str:
        """Choose the connection's stripe for the next message's bytes if that pays, and return its name."""
        stripe = self.channel.stripe
        if not stripe or size < (1 if stripe.is_shared else 2 * stripe.chunk_bytes):
            return ""
        stripe.align()
        return self.channel.stripe_name

    def tenant(self, request: wire.Scoped) -> str:
        return request.tenant if self.identity.is_admin and request.tenant else self.identity.tenant

    def keys(self, request: wire.Scoped, digests: bytes) -> list[bytes]:
        return scoped(scope_of(self.tenant(request)), digests)

    @property
    def lease_owner(self) -> str | None:
        return None if self.identity.is_admin else self.identity.tenant
