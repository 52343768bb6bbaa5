"""One client's connection, from the handshake on."""

import contextlib
import dataclasses
import logging
import secrets
import socket
import time
from collections.abc import Callable, Generator
from typing import Any

from kvcairn.protocol import admin_messages, peer_messages
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import Channel, ProtocolError, frame
from kvcairn.protocol.session_messages import EndSession
from kvcairn.protocol.watch_messages import Poll
from kvcairn_kernels import tls
from kvcairn_node.index.leases import Gone
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.observe.probes import PROBE_ENGINE
from kvcairn_node.server import caller
from kvcairn_node.server.caller import Caller
from kvcairn_node.server.listener import Busy, Session, Wait
from kvcairn_node.server.requests import (
    admin,
    finding,
    loading,
    objects,
    outcomes,
    parts,
    peers,
    pinning,
    prefetching,
    storing,
    widening,
)
from kvcairn_node.server.services import Services
from kvcairn_node.server.tenants import VIEWER, Identity
from kvcairn_node.tiers.shared import TierFailed

log = logging.getLogger("kvcairn.node")

PEER_ENGINE = "kvcairn-node"
# With an administrator's credential these count against no tenant's limits.
_OWN_ENGINES = (PROBE_ENGINE, PEER_ENGINE, "kvcairn-cli", "kvcairn-operator")
_UNCOUNTED = NodeMetrics()
_LOG_REFUSALS_SECONDS = 10.0
_next_refusal_logged = 0.0

Handlers = dict[type[wire.Message], Callable[[Caller, Any], None]]


def _ping(client: Caller, request: wire.Ping) -> None:
    if request.engine and client.identity != VIEWER:
        client.node.engines.saw(client.identity.tenant, request.engine)
    client.reply(client.node.status())


_FOR_ALL: Handlers = {
    wire.Ping: _ping,
    wire.Widen: widening.widen,
    wire.Join: widening.join,
    wire.Locate: finding.locate,
    wire.Match: finding.match,
    Poll: finding.poll,
    wire.Acquire: finding.acquire,
    wire.Report: outcomes.report,
    wire.Outcomes: outcomes.outcomes,
    wire.Prefetch: prefetching.prefetch,
    wire.Pin: pinning.pin,
    wire.Unpin: pinning.unpin,
    EndSession: pinning.end_session,
    wire.Release: finding.release,
    wire.Find: objects.find_objects,
    wire.Read: loading.read,
    wire.Borrow: loading.lend,
    wire.Discard: loading.discard,
    wire.Prepare: storing.store,
    wire.Parts: parts.from_rank,
    wire.Delete: objects.delete_objects,
}
_FOR_ADMINS: Handlers = {
    admin_messages.Inspect: admin.inspect,
    admin_messages.Measure: admin.measure,
    admin_messages.Purge: admin.purge,
    admin_messages.ListRules: admin.list_rules,
    admin_messages.Keep: admin.keep,
    admin_messages.Drain: admin.drain,
    admin_messages.Record: admin.record,
    admin_messages.Recall: admin.recall,
    admin_messages.Trace: admin.trace,
    admin_messages.Traces: admin.trace_all,
    admin_messages.Preview: admin.preview,
    admin_messages.Probe: admin.probe,
    peer_messages.NodeUsage: peers.exchange,
    peer_messages.Hold: peers.hold,
}
_FOR_VIEWERS = (
    wire.Ping,
    admin_messages.Inspect,
    admin_messages.Measure,
    admin_messages.Recall,
    admin_messages.Trace,
    admin_messages.Probe,
)
_HANDLERS = _FOR_ALL | _FOR_ADMINS


def refusal(why: str) -> bytes:
    return frame(wire.Refused(why))


def serve(node: Services, connection: socket.socket) -> Session:
    with node.tls.accept(connection) as sock, contextlib.ExitStack() as held:
        client = Caller(node, Channel(sock), node.metrics, Identity("", False), held)
        try:
            credential = yield from _greet(client)
            is_own = client.identity.is_admin and client.engine in _OWN_ENGINES
            if not is_own:
                held.enter_context(node.admission.connection(client.identity.tenant))
            client.reply(wire.Welcome(node.incarnation, node.status(), node.offer))
            while sock.fileno() >= 0:  # Or it has become a lane of another connection.
                yield from _input(client.channel, wire.IDLE_SECONDS, "" if is_own else client.identity.tenant)
                with contextlib.nullcontext() if is_own else node.admission.request(client.identity.tenant):
                    _take_request(client, credential)
        except Busy as why:
            client.reply(wire.Refused(str(why), "busy"))
        except ProtocolError as error:
            if error.code != "busy":
                _note_refusal(node, error)
            client.reply(wire.Refused(str(error), error.code))


def _input(channel: Channel, seconds: float, group: str = "") -> Session:
    """Wait for the client without a thread."""
    if not channel.has_read_ahead():
        yield channel.socket, seconds, group


def _take_request(client: Caller, credential: str) -> None:
    client.channel.allow(caller.CLIENT_SECONDS)
    request = client.channel.receive(*_HANDLERS, patience=caller.CLIENT_SECONDS)
    if client.node.tenants.identity(credential) != client.identity:
        raise ProtocolError("this connection's credential has been withdrawn", "unauthorized")
    _check_tls(client)
    _answer(client, request)


def _check_tls(client: Caller) -> None:
    if client.node.tls.required and not isinstance(client.channel.socket, tls.SOCKETS):
        raise ProtocolError(wire.WANTS_TLS, "incompatible")


def _note_refusal(node: Services, error: ProtocolError) -> None:
    global _next_refusal_logged  # A client that is set up wrongly tries again twice a second.
    node.metrics.errors.labels("unauthorized" if error.code == "unauthorized" else "protocol").inc()
    if time.monotonic() > _next_refusal_logged:
        _next_refusal_logged = time.monotonic() + _LOG_REFUSALS_SECONDS
        log.warning("refused a client: %s", error)


def _only_looks(request: wire.Message) -> bool:
    """Whether it is a step of `kvcairn explain` with a prompt, which takes no lease and counts as no use."""
    return (
        isinstance(request, wire.Locate)
        or (isinstance(request, wire.Match) and not request.is_use)
        or (isinstance(request, wire.Acquire) and request.peek)
    )


def _answer(client: Caller, request: wire.Message) -> None:
    kind, started = type(request), time.monotonic()
    try:
        if client.identity == VIEWER and _only_looks(request):
            assert isinstance(request, wire.Scoped)
            client = dataclasses.replace(client, identity=Identity(request.tenant, False))
        if client.identity == VIEWER and kind not in _FOR_VIEWERS:
            client.reply(wire.Refused("this credential is read-only", "unauthorized"))
        elif kind in _FOR_ADMINS and not (client.identity.is_admin or client.identity == VIEWER):
            client.reply(wire.Refused("this call needs an administrator's credential", "unauthorized"))
        elif not client.node.started and kind in (wire.Match, wire.Acquire, wire.Find, wire.Prepare):
            client.reply(wire.Refused("the node is starting"))
        else:
            _HANDLERS[kind](client, request)
    except (Gone, TierFailed) as why:
        client.reply(wire.Refused(str(why), "redis" if isinstance(why, TierFailed) else ""))
    name = "read" if kind is wire.Borrow else kind.__name__.lower()
    client.metrics.request_seconds.labels(name).observe(time.monotonic() - started)


def _greet(client: Caller) -> Generator[Wait, None, str]:
    """Settle who the client is. Returns its credential."""
    node, channel, credential = client.node, client.channel, ""
    channel.allow(caller.CLIENT_SECONDS)
    if channel.read(len(wire.MAGIC)) != wire.MAGIC:
        raise ProtocolError(
            f"this port speaks kvcairn's own protocol{'' if node.tls.offered else ', without TLS'}"
        )
    hello = channel.receive(wire.Hello, most_bytes=wire.MAX_GREETING_BYTES)
    _check_tls(client)
    if wire.VERSION not in hello.versions:
        raise ProtocolError(
            f"the client speaks protocol {hello.versions[:8]}, and this node {[wire.VERSION]}",
            "incompatible",
        )
    if node.tenants.required:
        nonce = secrets.token_bytes(32)
        channel.send(wire.Challenge(nonce))
        yield from _input(channel, channel.seconds_left())
        proof = channel.receive(wire.Proof, most_bytes=wire.MAX_GREETING_BYTES)
        credential = node.tenants.proven(nonce, proof.mac, proof.fingerprint) or ""
    identity = node.tenants.identity(credential)
    if identity is None:
        raise ProtocolError("the node does not know this credential", "unauthorized")
    client.identity, client.engine = identity, hello.engine
    if hello.engine == PROBE_ENGINE and identity.is_admin:
        client.is_probe, client.metrics = True, _UNCOUNTED
    return credential
