import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvcairn_kernels as kernels
from benchmarks.rig import certificates
from kvcairn.protocol.channel import Channel
from kvcairn_kernels import tls
from kvcairn_kernels.mover import Mover, span_of
from tests.kernels.test_kernels import piece, random_bytes

both_ways = pytest.mark.parametrize("native", [True, False], ids=["our connection", "Python's connection"])


def made(native, make, *arguments):
    """A context as it is here, or as it is where Python hides its OpenSSL."""
    if native and not tls.lib:
        pytest.skip("this Python hides its OpenSSL")
    with pytest.MonkeyPatch.context() as patch:
        if not native:
            patch.setattr(tls, "lib", None)
        return make(*arguments)


def serving(folder, native=True):
    return made(native, tls.server, folder / "cert.pem", folder / "key.pem")


@pytest.fixture
def connect(stack):
    def secured(context, plain, name):
        plain.settimeout(30)
        channel = Channel(stack.enter_context(context.wrap(plain, name)))
        channel.allow(30)
        return channel

    def connect(client, server, name="127.0.0.1"):
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
            plain = socket.create_connection(listener.getsockname())
            right = pool.submit(secured, server, listener.accept()[0], None)
            with plain:
                return secured(client, plain, name), right.result()

    return connect


@pytest.fixture
def pair(tmp_path, connect):
    """Each end has its records moved in C, or by Python."""
    certificates.issue(tmp_path)

    def pair(left_is_native=True, right_is_native=True):
        ends = connect(
            made(left_is_native, tls.client, tmp_path / "ca.pem"), serving(tmp_path, right_is_native)
        )
        assert [bool(tls.handle_of(end.socket)) for end in ends] == [left_is_native, right_is_native]
        return ends

    return pair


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


def test_a_frame_times_out_ends_with_its_peer_and_is_not_sent_on_a_closed_socket(pair):
    left, right = pair()
    assert not left.has_read_ahead()
    left.allow(0.05)
    with pytest.raises(TimeoutError):
        left.read(1)
    right.write(memoryview(b"ab"))
    right.socket.close()
    left.allow(30)
    assert (left.read(1), left.has_read_ahead(), left.read(1)) == (b"a", True, b"b")
    with pytest.raises(ConnectionResetError):
        left.read(1)
    with pytest.raises(OSError, match="Bad file descriptor"):
        right.socket.send(b"c")


@pytest.mark.parametrize("bulk", [False, True])
def test_another_thread_can_end_a_wait(pair, bulk):
    (left, _), target = pair(), np.zeros((1, 100), np.uint8)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(left.receive_bulk, [span_of(target)]) if bulk else pool.submit(left.read, 1)
        left.socket.shutdown(socket.SHUT_RDWR)
        with pytest.raises(ConnectionError):
            waiting.result()


def test_a_child_that_drops_its_copy_leaves_the_connection_working(pair):
    left, right = pair()
    if not (child := os.fork()):
        left.socket.close()
        tls.lib.SSL_free(left.socket.handle)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    left.write(memoryview(b"still"))
    assert right.read(5) == b"still"


HOSTS = ["cache.test", "*.nodes.test", "pod*.partly.test", "127.0.0.2"]


@both_ways
@pytest.mark.parametrize("name", ["127.0.0.1", "cache.test", "CACHE.test", "a.nodes.test"])
def test_a_certificate_of_any_trusted_authority_is_taken_for_its_names(tmp_path, connect, native, name):
    folders = [certificates.issue(tmp_path / each, HOSTS) for each in ("old", "new")]
    client = made(native, tls.client, "".join((folder / "ca.pem").read_text() for folder in folders))
    for folder in folders:
        assert 4.9 < tls.days_valid(connect(client, serving(folder), name)[0].socket) <= 5


@both_ways
@pytest.mark.parametrize(
    "name", ["other.test", "a.cache.test", "a.b.nodes.test", "pod1.partly.test", "node", "127.0.0.2", "::1"]
)
def test_a_certificate_for_another_name_is_refused(tmp_path, connect, native, name):
    certificates.issue(tmp_path, HOSTS)
    with pytest.raises(ssl.SSLError, match=r"CERTIFICATE_VERIFY_FAILED.*(?i:hostname|IP address) mismatch"):
        connect(made(native, tls.client, tmp_path / "ca.pem"), serving(tmp_path), name)


@pytest.mark.parametrize("name", ["", ".test", "127.0.0.1\0.other.test"])
def test_a_name_that_would_weaken_the_check_is_refused(tmp_path, connect, name):
    certificates.issue(tmp_path, HOSTS)
    with pytest.raises(ValueError, match=r"no host name|label empty"):
        connect(made(True, tls.client, tmp_path / "ca.pem"), serving(tmp_path), name)


@both_ways
def test_an_untrusted_or_expired_certificate_is_refused(tmp_path, connect, native, monkeypatch):
    expired, stranger = certificates.issue(tmp_path / "a", days=-0.5), certificates.issue(tmp_path / "b")
    monkeypatch.setenv("SSL_CERT_FILE", str(stranger / "ca.pem"))  # The system's authorities do not count.
    client = made(native, tls.client, expired / "ca.pem")
    with pytest.raises(ssl.SSLError, match="certificate has expired"):
        connect(client, serving(expired))
    with pytest.raises(ssl.SSLError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(client, serving(stranger))
    left, right = connect(made(native, tls.unchecked_client), serving(stranger))
    left.write(memoryview(b"any"))
    assert right.read(3) == b"any"


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion:DeprecationWarning")
def test_a_client_that_offers_only_tls_1_1_is_refused_and_1_2_is_served(tmp_path, connect):
    client = made(False, tls.client, certificates.issue(tmp_path) / "ca.pem")
    client.settings.maximum_version = ssl.TLSVersion.TLSv1_2
    assert connect(client, serving(tmp_path))[0].socket.version() == "TLSv1.2"
    client.settings.set_ciphers("ALL:@SECLEVEL=0")
    client.settings.minimum_version = client.settings.maximum_version = ssl.TLSVersion.TLSv1_1
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        connect(client, serving(tmp_path))
