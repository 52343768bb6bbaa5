"""uvicorn around the engine's routes, with the limits that it has no settings for."""

import asyncio
import signal
import time
from types import FrameType

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from kvcairn_engine.engine import Engine
from kvcairn_engine.errors import PastLimit
from kvcairn_engine.http import limits
from kvcairn_engine.http.api import create_app

SHUTDOWN_SECONDS = 10


class _Admitting:
    """Middleware that gives the routes a body once all of it is there.

    Probes and scrapes have none, and are always let in.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._admission = app, limits.RequestLimits()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        request, unread = Request(scope, receive), list[Message]()

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        try:
            announced = int(request.headers.get("Content-Length", 0))
            async with self._admission.body(announced, request.stream()) as body:
                unread.append({"type": "http.request", "body": body})
                await self._app(scope, replay, send)
        except PastLimit as refusal:
            await JSONResponse(refusal.body, refusal.status)(scope, receive, send)
        except ClientDisconnect:
            pass
        return None


class _LimitedConnection(H11Protocol):
    """A connection with a deadline for a request's head, for which uvicorn itself waits for ever."""

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(limits.CLIENT_SECONDS, self._close_if_idle)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(limits.CLIENT_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            self.transport.close()


class Server(uvicorn.Server):
    """The HTTP server.

    At a signal, requests get some time to finish, and are then ended with an error that says why.
    """

    def __init__(self, engine: Engine, model_name: str) -> None:
        app = _Admitting(create_app(engine, model_name))
        super().__init__(
            uvicorn.Config(
                app, http=_LimitedConnection, ws="none", log_level="warning", timeout_graceful_shutdown=60
            )
        )
        self._engine = engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._engine.stop_at = min(
            self._engine.stop_at, time.monotonic() + SHUTDOWN_SECONDS * (sig != signal.SIGINT)
        )
        super().handle_exit(sig, frame)
