"""What gateways say: that a conversation has ended."""

import msgspec

from kvcairn.interfaces.node import end_session
from kvcairn.model.signals import session_digest
from kvcairn_node.server.services import Services


class EndOrder(msgspec.Struct, forbid_unknown_fields=True):
    """The body of `POST /v1/end`."""

    session: str


def end(node: Services, tenant: str, order: EndOrder) -> dict[str, int]:
    return {"tokens": end_session(node.cluster, session_digest(order.session), tenant)}
