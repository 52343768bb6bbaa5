"""One address in front of replicas, or of prefill and decode engines. It needs no model and no cache."""

import asyncio
import contextlib
import hashlib
import json
import logging
import socket
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from aiohttp import web

from kvcairn_engine.errors import SHUTTING_DOWN, PastLimit, error_body
from kvcairn_engine.http import limits

log = logging.getLogger("kvcairn.route")

# A conversation leaves its engine once that has so many more requests than the least busy one.
SLACK = 4
_HEALTH_SECONDS, _SILENT_SECONDS = 1.0, 10.0
_CONVERSATIONS = 100_000
_PIECE = 64  # Of a prompt, in characters or tokens.
_MOST_PIECES = 16_384  # Hashing holds up the other requests, so a conversation is known by so many.
_LOST = (aiohttp.ClientError, TimeoutError)


@dataclass(eq=False)
class _Backend:
    """One engine behind the router."""

    url: str
    role: str | None = None  # None while it is down.
    space: str | None = None
    incarnation: str = ""
    reported: bool = False  # That it is down.
    last_turn: int = 0
    # One for each request. They expire only when the engine falls silent.
    deadlines: set[asyncio.Timeout] = field(default_factory=set)

    @property
    def requests(self) -> int:
        return len(self.deadlines)


def _prefixes(body: Any) -> list[bytes]:
    """A digest for each start of the conversation, the shortest first."""
    fields = body if isinstance(body, dict) else {}
    pieces, prompt = fields.get("messages"), fields.get("prompt")
    if not isinstance(pieces, list):
        whole = prompt[: _PIECE * _MOST_PIECES] if isinstance(prompt, str | list) else ""
        pieces = [whole[end - _PIECE : end] for end in range(_PIECE, len(whole) + 1, _PIECE)]
    digest, digests = hashlib.blake2b(repr(fields.get("cache_salt")).encode(), digest_size=16), []
    for piece in pieces[:_MOST_PIECES]:
        digest.update(json.dumps(piece, sort_keys=True).encode())
        digests.append(digest.digest())
    return digests


class Router:
    """Sends each request to an engine."""

    def __init__(self, urls: list[str]) -> None:
        self._turns = 0
        self._engines = [_Backend(url) for url in urls]
        self._homes: OrderedDict[tuple[tuple[str, ...], bytes], _Backend] = OrderedDict()
        self._admission = limits.RequestLimits()
        self.app = web.Application()
        self.app.add_routes(
            web.post(path, self._admit) for path in ("/v1/completions", "/v1/chat/completions")
        )
        self.app.add_routes([web.get("/v1/models", self._admit), web.get("/health", self._health)])
        self.app.cleanup_ctx.append(self._watching)

    def run(self, listener: socket.socket) -> None:
        """Serve until a signal."""
        web.run_app(
            self.app,
            sock=listener,
            print=None,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=limits.CLIENT_SECONDS,  # It also bounds the wait for a request's head.
        )

    async def _watching(self, _app: web.Application) -> AsyncIterator[None]:
        async def watch(engine: _Backend) -> None:
            while True:
                await asyncio.sleep(_HEALTH_SECONDS)
                await self._check(engine)

        # A connection for each request, as a kept one that the engine closes would look like its loss.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(sock_connect=5)
        )
        async with self._session:
            await asyncio.gather(*map(self._check, self._engines))
            watchers = [asyncio.create_task(watch(engine)) for engine in self._engines]
            yield
            for watcher in watchers:
                watcher.cancel()

    async def _check(self, engine: _Backend) -> None:
        try:
            async with asyncio.timeout(_SILENT_SECONDS), self._session.get(f"{engine.url}/health") as reply:
                health = await reply.json()
            role, space, incarnation = str(health["role"]), health["space"], health["incarnation"]
        except TimeoutError:
            self._lose(engine, "it does not answer")
            for deadline in engine.deadlines:
                if not deadline.expired():
                    deadline.reschedule(0)
        except (aiohttp.ClientError, ValueError, LookupError, TypeError) as error:
            self._lose(engine, error)
        else:
            others = [other.url for other in self._engines if other.role and other.space != space]
            if others and not engine.role:
                log.warning(
                    "%s shares no cache with %s: is the model or a flag another?", engine.url, others[0]
                )
            if incarnation != engine.incarnation:  # It has restarted, and holds nothing of its conversations.
                self._homes = OrderedDict(home for home in self._homes.items() if home[1] is not engine)
            engine.role, engine.space, engine.incarnation, engine.reported = role, space, incarnation, False

    def _lose(self, engine: _Backend, why: object) -> None:
        if not engine.reported:
            log.warning("going on without %s: %s", engine.url, str(why) or "it does not answer")
        engine.role, engine.reported = None, True

    async def _health(self, _request: web.Request) -> web.Response:
        serving = any(engine.role in ("decode", "combined") for engine in self._engines)
        engines = {engine.url: {"role": engine.role, "requests": engine.requests} for engine in self._engines}
        return web.json_response({"engines": engines}, status=200 if serving else 503)

    def _candidates(self, roles: tuple[str, ...], prefixes: list[bytes]) -> Iterator[_Backend]:
        """The engines to try: the conversation's own unless it is overloaded, then the least busy."""
        untried = list(self._engines)
        while able := [engine for engine in untried if engine.role in roles]:
            chosen = min(able, key=lambda engine: (engine.requests, engine.last_turn))
            home = next(filter(None, (self._homes.get((roles, key)) for key in reversed(prefixes))), None)
            if home in able and home and home.requests < chosen.requests + SLACK:
                chosen = home
            # Only whole requests are noted, so a shared system prompt draws no conversations together.
            if prefixes:
                self._homes[roles, prefixes[-1]] = chosen
                self._homes.move_to_end((roles, prefixes[-1]))
            if len(self._homes) > _CONVERSATIONS:
                self._homes.popitem(last=False)
            chosen.last_turn = self._turns = self._turns + 1
            untried.remove(chosen)
            yield chosen

    @contextlib.asynccontextmanager
    async def _asking(self, engine: _Backend) -> AsyncIterator[None]:
        """Count a request to an engine. If the engine is lost, the block ends with no error."""
        try:
            async with asyncio.timeout(None) as deadline:
                engine.deadlines.add(deadline)
                try:
                    yield
                finally:
                    engine.deadlines.remove(deadline)
        except _LOST as error:
            self._lose(engine, error)

    async def _admit(self, request: web.Request) -> web.StreamResponse:
        try:
            async with self._admission.body(request.content_length or 0, request.content.iter_any()) as data:
                return await self._complete(request, data)
        except PastLimit as refusal:
            return web.json_response(refusal.body, status=refusal.status)

    async def _complete(self, request: web.Request, data: bytes) -> web.StreamResponse:
        prefixes, prefilled = [], request.method == "GET"
        with contextlib.suppress(ValueError, RecursionError):  # The engine says what is wrong with it.
            prefixes = _prefixes(json.loads(data))
        sent: dict[str, Any] = {"data": data, "headers": {"Content-Type": "application/json"}}
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        for engine in self._candidates(("decode", "combined"), prefixes):
            async with self._asking(engine):
                if engine.role == "decode" and not prefilled:
                    await self._prefill(request.path, sent, prefixes)
                    prefilled = True
                async with self._session.request(request.method, engine.url + request.path, **sent) as reply:
                    if reply.content_type == "text/event-stream":
                        if await _relay(reply, request, stream):
                            return stream
                    elif reply.status != 503:  # Or it is shutting down.
                        body = await reply.read()
                        return web.Response(body=body, status=reply.status, content_type="application/json")
            if stream.prepared:  # Another engine would double its tokens.
                lost = error_body("the engine was lost in the middle of its reply", "server_error")
                with contextlib.suppress(ConnectionError):
                    await stream.write(f"data: {json.dumps(lost)}\n\n".encode())
                return stream
        return web.json_response(error_body("no decode or combined engine is up", "server_error"), status=503)

    async def _prefill(self, path: str, sent: dict[str, Any], prefixes: list[bytes]) -> None:
        """Have a prefill engine compute the prompt.

        Whatever comes of it, the decoder computes what it does not find in the cache.
        """
        for engine in self._candidates(("prefill",), prefixes):
            async with (
                self._asking(engine),
                self._session.post(f"{engine.url}/prefill{path}", **sent) as reply,
            ):
                answer = await reply.text()
                if reply.status < 500:
                    return
                log.warning("a prefill on %s failed: %s", engine.url, answer)


async def _relay(reply: aiohttp.ClientResponse, request: web.Request, stream: web.StreamResponse) -> bool:
    """Pass a reply on.

    Returns False if the engine shuts down before the first token, so that another can take over.
    """
    while event := await reply.content.readuntil(b"\n\n"):
        if not stream.prepared and event.startswith(b'data: {"error"') and SHUTTING_DOWN.encode() in event:
            return False
        try:
            await stream.prepare(request)
            await stream.write(event)
        except ConnectionError:  # The client has left, which is no fault of the engine's.
            break
    return True
