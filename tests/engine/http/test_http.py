"""What a client can cost `kvcairn serve` and `kvcairn route`, each in this process, with small limits."""

import asyncio
import contextlib
import http.client
import json
import socket
import threading
from unittest import mock

import pytest
from aiohttp import web

from kvcairn_cli.servers.listening import listen
from kvcairn_engine.http import limits, router
from kvcairn_engine.http.server import Server
from tests.support import wait_for

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
GOOD = b'{"prompt": "Hi", "max_tokens": 2}'


@contextlib.contextmanager
def in_a_thread(run, stop):
    listener, address = listen("127.0.0.1", 0)
    thread = threading.Thread(target=run, args=[listener], daemon=True)
    thread.start()
    try:
        yield address
    finally:
        stop()
        thread.join()


def routing(addresses):
    loop = asyncio.new_event_loop()

    def run(listener):
        with (
            mock.patch.object(loop, "add_signal_handler"),
            mock.patch("asyncio.new_event_loop", lambda: loop),
        ):
            router.Router([f"http://{address}" for address in addresses]).run(listener)

    def leave():
        raise web.GracefulExit

    return in_a_thread(run, lambda: loop.call_soon_threadsafe(leave))


def serving(engine):
    server = Server(engine, "m")
    return in_a_thread(lambda listener: server.run([listener]), lambda: setattr(server, "should_exit", True))


def post(address, body):
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=60)) as connection:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        return answer_of(connection.getresponse())


def answer_of(response):
    body = json.load(response)
    return response.status, body["error"]["message"] if "error" in body else ""


def answer_on(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return answer_of(response)


@pytest.fixture(params=["serve", "route"])
def start(request, rig, stack, monkeypatch):
    def start(**smaller):
        for name, value in smaller.items():
            monkeypatch.setattr(limits, name, value)
        address = stack.enter_context(serving(rig("llama", cached=False).engine))
        address = stack.enter_context(routing([address])) if request.param == "route" else address
        wait_for(lambda: post(address, GOOD) == (200, ""))
        return address

    return start


@pytest.fixture
def send(stack):
    def send(address, data):
        sock = stack.enter_context(socket.create_connection(address, 60))
        sock.sendall(data)
        return sock

    return send


def test_a_bad_body_gets_an_error_in_openai_s_shape(start, send):
    address, too_large = start(), (413, f"the body is past the limit of {32 << 20} bytes")
    assert answer_on(send(address, HEAD + b"Content-Length: 33554433\r\n\r\n")) == too_large
    assert post(address, iter([b" " * (1 << 20)] * 33)) == too_large  # In chunks, with no length.
    assert post(address, '{"prompt": "Zoë"}'.encode("cp1252")) == (
        400,
        "the body is not UTF-8 text, from byte 14 on",
    )
    for body, words in [
        (b"[" * 100_000, "body"),
        (b"{", "JSON"),
        (rb'{"prompt": "\ud800"}', "Unicode"),
        (rb'{"prompt": "x", "logit_bias": {"\ud800": 1}}', "logit_bias"),
        (rb'{"prompt": "x", "cache_salt": "\ud800"}', "cache_salt"),
        (json.dumps({"prompt": "x" * (32 * 16384 + 1)}), "limit is 524288"),
        (json.dumps({"prompt": ["x"] * 129}), "128 choices"),
        (json.dumps({"prompt": "x", "stop": ["y"] * 65}), "at most 64"),
    ]:
        status, message = post(address, body)
        assert status == 400 and words in message


def test_a_silent_or_slow_client_loses_its_connection(start, send):
    address = start(CLIENT_SECONDS=1)
    silent, in_the_head = send(address, b""), send(address, HEAD)
    in_the_body = send(address, HEAD + b"Content-Length: 100\r\n\r\n{")
    in_the_next_head = send(address, HEAD + b"Content-Length: %d\r\n\r\n%s" % (len(GOOD), GOOD))
    assert answer_on(in_the_next_head) == (200, "")
    in_the_next_head.sendall(HEAD)
    assert answer_on(in_the_body) == (408, "the body did not arrive within 1 s")
    assert [sock.recv(1) for sock in (silent, in_the_head, in_the_next_head)] == [b""] * 3


@pytest.mark.parametrize(
    ("smaller", "words"), [({"MAX_HELD_BYTES": 1000}, "1000 bytes"), ({"MAX_REQUESTS": 1}, "1 open requests")]
)
def test_open_requests_are_bounded_and_one_that_leaves_gives_its_room_back(start, send, smaller, words):
    address = start(**smaller)

    def refused_beside_a_large_one():
        with send(address, HEAD + b"Content-Length: 999\r\n\r\n" + b" " * 990):
            status, message = post(address, GOOD)
        return status == 503 and words in message

    wait_for(refused_beside_a_large_one)
    wait_for(lambda: post(address, GOOD) == (200, ""))


def test_a_client_that_stops_reading_is_dropped(monkeypatch, send):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.5)
    listener, address = listen("127.0.0.1", 0)
    with listener, send(address, b""), listener.accept()[0] as served, pytest.raises(TimeoutError):
        while True:
            served.sendall(bytes(1 << 20))


def test_a_restarted_engine_loses_its_conversations_and_the_others_keep_theirs():
    async def check():
        healths = {name: {"role": "combined", "space": "s", "incarnation": "first"} for name in "ab"}
        routes = router.Router(list(healths))

        @contextlib.asynccontextmanager
        async def get(url):
            yield mock.Mock(json=mock.AsyncMock(return_value=healths[url.removesuffix("/health")]))

        async def homes(conversations):
            await asyncio.gather(*map(routes._check, routes._engines))
            return "".join(next(routes._candidates(("combined",), [bytes([n])])).url for n in conversations)

        routes._session = mock.Mock(get=get)
        assert await homes([0, 1, 2, 3]) == "abab"
        assert await homes([1, 3, 0, 2]) == "bbaa"
        healths["a"]["incarnation"] = "second"  # Between two looks, so that it was never seen to be down.
        assert await homes([0, 1, 3]) == "bbb"

    asyncio.run(check())
