"""Giving a client's connection a stripe: its other connections as lanes, or on this host a shared ring."""

import contextlib
import fcntl
import os
import secrets

from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import Channel
from kvcairn_kernels import tls
from kvcairn_kernels.mapping import map_shared
from kvcairn_kernels.stripe import Stripe, shared_bytes
from kvcairn_node.index.leases import Gone
from kvcairn_node.server import caller
from kvcairn_node.server.caller import Caller
from kvcairn_node.server.sharing import Joining

_SEAL_FUTURE_WRITE = 0x10  # Linux 5.1


def widen(client: Caller, request: wire.Widen) -> None:
    channel = client.channel
    stripe = Stripe(channel.socket, request.lanes, request.chunk_bytes, caller.CLIENT_SECONDS)
    try:
        with contextlib.ExitStack() as held:
            if channel.stripe:
                raise Gone("this connection has a stripe already")
            held.enter_context(client.node.admission.lanes(client.identity.tenant, request.lanes))
            held.callback(stripe.close)
            _share_ring(client, stripe, request) if request.ring_bytes else _await_lanes(client, stripe)
            client.held.enter_context(held.pop_all())
    except Gone as why:
        client.reply(wire.Refused(str(why), wire.NO_STRIPE))
    else:
        channel.stripe = stripe
        client.reply(wire.Done())


def _offer(client: Caller, widening: wire.Widening) -> None:
    client.reply(widening)
    if not client.channel.receive(wire.Widened).is_whole:
        raise Gone("the client has given up")


def _share_ring(client: Caller, stripe: Stripe, request: wire.Widen) -> None:
    """The client backs the ring with its own memory. Once that is sealed, it cannot take the memory away."""
    size = shared_bytes(request.lanes, request.chunk_bytes, request.ring_bytes)
    if not client.node.offer.host_socket:
        raise Gone("this node shares no memory")
    with open(os.memfd_create("kvcairn-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "rb", 0) as file:
        os.ftruncate(file.fileno(), size)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        with client.node.sharing.lending(file.fileno()) as token:
            _offer(client, wire.Widening(token))
        try:
            memory = map_shared(file.fileno())
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, _SEAL_FUTURE_WRITE)
        except OSError as error:
            raise Gone(f"the ring cannot be mapped and sealed: {error.strerror}") from error
        if 512 * os.fstat(file.fileno()).st_blocks < size:
            raise Gone("the client has not backed all of the ring")
    stripe.over_memory(memory)


def _await_lanes(client: Caller, stripe: Stripe) -> None:
    if not tls.is_native(client.channel.socket):
        raise Gone("this node's Python hides its OpenSSL")
    sharing, token = client.node.sharing, secrets.token_bytes(16)
    sharing.joining[token] = joining = Joining(client.identity, type(client.channel.socket), stripe.lanes)
    try:
        _offer(client, wire.Widening(token, sharing.transfer_host))
    finally:
        with joining.lock:
            del sharing.joining[token]
            stripe.sockets = [lane for _, lane in sorted(joining.sockets.items())]
    if len(stripe.sockets) < stripe.lanes:
        raise Gone("some of its lanes have not joined")
    stripe.over_sockets(stripe.sockets)


def join(client: Caller, request: wire.Join) -> None:
    """Take the caller's socket away from its session, which then ends."""
    waiting, own = client.node.sharing.joining, client.channel.socket
    joining = waiting.get(request.token)
    if not joining or (joining.identity, joining.socket_type) != (client.identity, type(own)):
        raise Gone("no connection like this one waits for lanes with that token")
    with joining.lock:
        if request.token not in waiting or request.lane >= joining.lanes or request.lane in joining.sockets:
            raise Gone(f"lane {request.lane} is not waited for")
        lane = Channel(joining.sockets.setdefault(request.lane, tls.take_over(own)))
        lane.allow(caller.CLIENT_SECONDS)
        lane.send(wire.Done())
