import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvcairn_kernels as kernels
from benchmarks import certificates
from kvcairn.protocol.channel import Channel
from kvcairn_kernels import tls
from kvcairn_kernels.mover import Mover, span_of
from tests.kernels.test_kernels import piece, random_bytes


@pytest.fixture
def pair(tmp_path, stack):
    """Each end has its records moved in C, or by Python."""
    certificates.issue(tmp_path)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    trusting = ssl.create_default_context(cafile=tmp_path / "ca.pem")

    def secured(native, context, plain, **options):
        wrapped = tls.wrap(context, plain, **options) if native else context.wrap_socket(plain, **options)
        assert bool(tls.handle_of(wrapped)) == native
        channel = Channel(stack.enter_context(wrapped))
        channel.socket.settimeout(30)
        channel.allow(30)
        return channel

    def connect(left_is_native=True, right_is_native=True):
        if not tls.NATIVE and (left_is_native or right_is_native):
            pytest.skip("this Python hides its OpenSSL")
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
            plain = socket.create_connection(listener.getsockname())
            right = pool.submit(secured, right_is_native, serving, listener.accept()[0], server_side=True)
            return secured(left_is_native, trusting, plain, server_hostname="127.0.0.1"), right.result()

    return connect


@pytest.mark.parametrize("sender_is_native", [False, True])
@pytest.mark.parametrize("receiver_is_native", [False, True])
def test_bulk_bytes_and_frames_alternate_on_one_connection(pair, sender_is_native, receiver_is_native):
    left, right = pair(sender_is_native, receiver_is_native)
    sources, whole = [random_bytes(3000, 130)[:, :128], random_bytes(1, 9_000_001)], random_bytes(1, 70_001)
    targets, copy = [np.zeros_like(source) for source in sources], np.zeros_like(whole)
    sent, received = piece(*sources), piece(*targets)

    def send():
        left.write(memoryview(b"first"))
        left.send_bulk([sent], Mover())
        left.send_bulk([span_of(whole)])
        left.write(memoryview(b"last"))

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send)
        assert right.read(5) == b"first"
        right.receive_bulk([received], Mover())
        right.receive_bulk([span_of(copy)])
        assert right.read(4) == b"last"
        sending.result()
    assert all(map(np.array_equal, [*sources, whole], [*targets, copy]))
    assert (
        sent.sums[0].tolist() == received.sums[0].tolist() == [kernels.crc32c(s.tobytes()) for s in sources]
    )


def test_a_silent_or_closed_peer_ends_a_transfer(pair):
    (left, right), memory = pair(), random_bytes(1, 64 << 20)
    for move in (left.receive_bulk, left.send_bulk):
        left.allow(0.05)
        with pytest.raises(TimeoutError):
            move([span_of(memory)])
    right.socket.close()
    assert not tls.handle_of(right.socket)
    left.allow(30)
    with pytest.raises(ConnectionError):
        left.receive_bulk([span_of(memory)])


def test_a_forged_record_gives_no_bytes(pair):
    (left, right), target = pair(), np.zeros((1, 100), np.uint8)
    os.write(left.socket.fileno(), b"\x17\x03\x03\x00\x75" + b"x" * 0x75)
    with pytest.raises(ConnectionAbortedError):
        right.receive_bulk([span_of(target)])
    assert not target.any()


def test_a_socket_that_got_no_connection_is_not_given_an_older_one(pair):
    older = pair(False, False)[0].socket
    keeps_it_alive, number = older._sslobj, older.detach()
    with socket.socket() as unconnected:
        os.dup2(unconnected.fileno(), number)
    with tls.wrap(keeps_it_alive.context, socket.socket(fileno=number), server_hostname="a") as secured:
        assert not tls.handle_of(secured)
