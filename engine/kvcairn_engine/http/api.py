"""The engine's HTTP routes."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kvcairn_engine.engine import Engine
from kvcairn_engine.errors import BadRequest, ClientGone, ShuttingDown, error_body
from kvcairn_engine.http.bodies import Body, ChatBody, CompletionBody
from kvcairn_engine.http.replies import Json, Reply
from kvcairn_engine.roles import Role
from kvcairn_engine.scheduling.generation import News, Request, TokenStep

log = logging.getLogger("kvcairn.engine")

_LOOK_SECONDS = 0.25  # How often a request that has no news looks whether its client is still there.


def _failure(error: Exception) -> Json:
    if not isinstance(error, ShuttingDown | ClientGone):
        log.error("a generation failed", exc_info=error)
    return error_body(f"the generation failed: {error}", "server_error")


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, allow_nan=False)}\n\n"


async def _steps(news: asyncio.Queue[News], http: HttpRequest) -> AsyncGenerator[TokenStep]:
    while not await http.is_disconnected():
        try:
            async with asyncio.timeout(_LOOK_SECONDS):
                item = await news.get()
        except TimeoutError:
            continue
        if isinstance(item, Exception):
            raise item
        if item is None:
            return
        yield item
    raise ClientGone


async def _choices(
    engine: Engine, requests: list[Request], reply: Reply, stream: bool, http: HttpRequest
) -> AsyncGenerator[Json]:
    """Each choice when it is whole, and when streaming each of its tokens before that."""
    for index, request in enumerate(requests):
        steps = []
        async with engine.running(request) as (generation, news):
            async for step in _steps(news, http):
                if stream:
                    yield reply.choice(index, [step], None)
                else:
                    steps.append(step)
        reply.count(index, generation)
        yield reply.choice(index, steps, generation.end)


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
    app = FastAPI(openapi_url=None)
    started, incarnation = int(time.time()), secrets.token_hex(8)

    async def answer(body: Body, http: HttpRequest) -> Response:
        role = engine.options.role
        if http.url.path.startswith("/prefill/") != (role == Role.PREFILL):
            return JSONResponse(
                error_body(f"this engine's role is {role}: send requests to `kvcairn route`"), 400
            )
        if role == Role.PREFILL:  # Its reply has no tokens, and comes once the cache has the prompt.
            body = body.model_copy(update={"n": 1, "stream": False})
        reply = Reply(body, model_name, engine.model.tokenizer)
        try:
            requests = await asyncio.to_thread(body.requests, engine.model, reply.id)
        except BadRequest as error:
            return JSONResponse(error_body(str(error)), 400)
        choices = _choices(engine, requests, reply, body.stream, http)
        if body.stream:
            return StreamingResponse(_events(choices, reply, body), media_type="text/event-stream")
        try:
            return JSONResponse(reply.envelope([choice async for choice in choices], with_usage=True))
        except Exception as error:  # noqa: BLE001 - clients expect OpenAI's error body
            return JSONResponse(_failure(error), 503 if isinstance(error, ShuttingDown) else 500)

    @app.post("/v1/completions")
    @app.post("/prefill/v1/completions")
    async def completions(body: CompletionBody, http: HttpRequest) -> Response:
        return await answer(body, http)

    @app.post("/v1/chat/completions")
    @app.post("/prefill/v1/chat/completions")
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
        space = engine.checkpoints.space.digest.hex() if engine.checkpoints else None
        return {"role": engine.options.role, "space": space, "incarnation": incarnation}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestValidationError)
    async def invalid_body(_http: HttpRequest, error: RequestValidationError) -> Response:
        problems = [
            f"{'.'.join(map(str, p['loc'][1:])) or 'the body'}: {p['msg']}" for p in error.errors()[:4]
        ]
        return JSONResponse(error_body("; ".join(problems)), 400)

    @app.exception_handler(HTTPException)
    async def not_served(_http: HttpRequest, error: HTTPException) -> Response:
        return JSONResponse(error_body(error.detail), error.status_code, error.headers)

    return app
