"""What nodes ask of one another, and the operator of them, to share their room."""

import time

from kvcairn.protocol import messages as wire
from kvcairn.protocol.peer_messages import Hold, NodeUsage
from kvcairn_node.cluster.neighbours import HOLD_SECONDS
from kvcairn_node.server.caller import Caller


def exchange(client: Caller, request: NodeUsage) -> None:
    # Before it hears, or the sender would get back what it has taught.
    own = client.node.neighbours.own(with_learnt=bool(request.learnt))
    client.node.neighbours.hear(request)
    client.reply(own)


def hold(client: Caller, request: Hold) -> None:
    client.node.neighbours.held_until = time.monotonic() + HOLD_SECONDS
    if request.room:
        client.node.handover.expect_room(request.room == "coming")
    client.reply(wire.Done())
