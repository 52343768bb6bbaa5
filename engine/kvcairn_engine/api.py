"""The engine's HTTP routes."""

import asyncio
import contextlib
import json
import logging
import signal
import time
from collections.abc import AsyncGenerator
from types import FrameType

import uvicorn
from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvcairn_engine.bodies import Body, ChatBody, CompletionBody
from kvcairn_engine.engine import Engine
from kvcairn_engine.errors import BadRequest, ShuttingDown
from kvcairn_engine.generation import Request
from kvcairn_engine.replies import Json, Reply

log = logging.getLogger("kvcairn.engine")

SHUTDOWN_SECONDS = 10


def _error(message: str, kind: str = "invalid_request_error") -> Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _failure(error: Exception) -> Json:
    if not isinstance(error, ShuttingDown):
        log.error("a generation failed", exc_info=error)
    return _error(f"the generation failed: {error}", "server_error")


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, allow_nan=False)}\n\n"


async def _choices(
    engine: Engine, requests: list[Request], reply: Reply, stream: bool, http: HttpRequest
) -> AsyncGenerator[Json]:
    """Each choice when it is whole, and when streaming each of its tokens before that."""
    for index, request in enumerate(requests):
        steps, finish_reason = [], None
        async with engine.running(request) as generation:
            while finish_reason is None:
                if await http.is_disconnected():
                    return
                step = await engine.step(generation)
                finish_reason = step.finish_reason
                if stream:
                    yield reply.choice(index, [step], None)
                else:
                    steps.append(step)
        reply.count(index, generation)
        yield reply.choice(index, steps, finish_reason)


async def _events(choices: AsyncGenerator[Json], reply: Reply, body: Body) -> AsyncGenerator[str]:
    try:
        async with contextlib.aclosing(choices):
            async for choice in choices:
                yield _event(reply.envelope([choice], with_usage=False))
    except Exception as error:  # noqa: BLE001 - the status line has gone, so only an event can say it
        yield _event(_failure(error))
        return
    if body.stream_options.include_usage:
        yield _event(reply.envelope([], with_usage=True))
    yield "data: [DONE]\n\n"


def create_app(engine: Engine, model_name: str) -> FastAPI:
    app = FastAPI(title="kvcairn serve", docs_url=None, redoc_url=None)
    started = int(time.time())

    async def answer(body: Body, http: HttpRequest) -> Response:
        reply = Reply(body, model_name, engine.model.tokenizer)
        try:
            requests = await asyncio.to_thread(body.requests, engine.model, reply.id)
        except BadRequest as error:
            return JSONResponse(_error(str(error)), 400)
        choices = _choices(engine, requests, reply, body.stream, http)
        if body.stream:
            return StreamingResponse(_events(choices, reply, body), media_type="text/event-stream")
        try:
            return JSONResponse(reply.envelope([choice async for choice in choices], with_usage=True))
        except Exception as error:  # noqa: BLE001 - clients expect OpenAI's error body
            return JSONResponse(_failure(error), 500)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, http: HttpRequest) -> Response:
        return await answer(body, http)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, http: HttpRequest) -> Response:
        return await answer(body, http)

    @app.get("/v1/models")
    async def models() -> Json:
        return {
            "object": "list",
            "data": [{"id": model_name, "object": "model", "created": started, "owned_by": "kvcairn"}],
        }

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "caching": engine.checkpoints is not None}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestValidationError)
    async def invalid_body(_http: HttpRequest, error: RequestValidationError) -> Response:
        problems = [
            f"{'.'.join(map(str, p['loc'][1:])) or 'the body'}: {p['msg']}" for p in error.errors()[:4]
        ]
        return JSONResponse(_error("; ".join(problems)), 400)

    return app


class Server(uvicorn.Server):
    """At a signal, requests get some time to finish, and are then ended with an error that says why."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        super().__init__(
            uvicorn.Config(create_app(engine, model_name), log_level="warning", timeout_graceful_shutdown=60)
        )
        self._engine = engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._engine.stop_at = min(
            self._engine.stop_at, time.monotonic() + SHUTDOWN_SECONDS * (sig != signal.SIGINT)
        )
        super().handle_exit(sig, frame)
