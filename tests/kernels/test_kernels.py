import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvcairn_kernels as kernels
from kvcairn_kernels.mover import ONE_BLOCK, UNSTAGED, Mover, Packed, Piece, array_slices, locate, span_of

SETS = kernels.instruction_sets()


@pytest.fixture(autouse=True)
def fastest_again():
    yield
    kernels.use(SETS[-1])


def crc_by_the_bit(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    return crc ^ 0xFFFFFFFF


def piece(*arrays):
    slices = array_slices([(a.ctypes.data, *a.shape, a.strides[0]) for a in arrays])
    return Piece(slices, ONE_BLOCK, 0, np.full((1, len(arrays)), 0xDEAD, np.uint32))


def move(arrays, packed, spans, gather):
    """Returns the checksums."""
    UNSTAGED.move([own := piece(*arrays)], Packed(30, packed.ctypes.data, np.array(spans, np.int64)), gather)
    return own.sums[0].tolist()


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("name", SETS)
def test_each_instruction_set_computes_crc32c(name):
    kernels.use(name)
    assert kernels.crc32c(b"123456789") == 0xE3069283
    data = random_bytes(1200).tobytes()
    for size in [*range(20), 255, 256, 257, 383, 384, 385, 1199]:
        assert kernels.crc32c(memoryview(data)[1 : size + 1]) == crc_by_the_bit(data[1 : size + 1])


@settings(deadline=None)
@given(
    name=st.sampled_from(SETS),
    shapes=st.lists(
        st.tuples(st.integers(0, 9), st.integers(1, 700), st.integers(0, 5)), min_size=1, max_size=4
    ),
    cut=st.floats(0, 1),
)
def test_gather_and_scatter_move_exactly_the_slices(name, shapes, cut):
    kernels.use(name)
    sources = [random_bytes(rows, width + gap)[:, :width] for rows, width, gap in shapes]
    expected = b"".join(source.tobytes() for source in sources)
    first = int(cut * len(expected))
    second = len(expected) - first
    spans, packed = [second + 3, first, 1, second], np.zeros(len(expected) + 4, np.uint8)
    sums = move(sources, packed, spans, gather=True)
    assert packed.tobytes() == b"\0" + expected[first:] + b"\0\0" + expected[:first] + b"\0"
    assert sums == [kernels.crc32c(source.tobytes()) for source in sources]
    kernels.checksum(alone := piece(*sources))
    assert alone.sums[0].tolist() == sums

    targets = [np.zeros((rows, width + gap), np.uint8) for rows, width, gap in shapes]
    assert move([t[:, : s[1]] for t, s in zip(targets, shapes, strict=True)], packed, spans, False) == sums
    for target, source, (_, width, _) in zip(targets, sources, shapes, strict=True):
        assert np.array_equal(target[:, :width], source)
        assert not target[:, width:].any()


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("offset", [0, 1, 33])
def test_copies_large_enough_to_stream_work_at_any_alignment(name, offset):
    source = random_bytes(5000, 1003)[:, :1001]
    kernels.use("portable")
    expected = kernels.crc32c(source.tobytes())
    kernels.use(name)
    packed = np.zeros(source.size + 64, np.uint8)
    assert move([source], packed, [offset, source.size], gather=True) == [expected]
    assert packed.tobytes() == bytes(offset) + source.tobytes() + bytes(64 - offset)


@pytest.mark.parametrize("spans", [[0, 99], [0, 101], [0]])
def test_spans_that_do_not_fit_are_refused(spans):
    target = np.zeros((1, 100), np.uint8)
    with pytest.raises(ValueError, match="do not fit"):
        move([target], np.ones(200, np.uint8), spans, gather=False)
    assert not target.any()


def test_a_move_that_is_late_writes_nothing():
    source, packed = random_bytes(1, 100), np.zeros(100, np.uint8)
    for own in (piece(source), span_of(source)):
        with pytest.raises(TimeoutError):
            UNSTAGED.move([own], Packed(-1, 0, span_of(packed)), gather=True)
    assert not packed.any()


@settings(deadline=None)
@given(
    runs=st.lists(st.tuples(st.integers(0, 50), st.integers(0, 4)), max_size=8),
    entry_bytes=st.integers(0, 9000),
    first=st.integers(0, 2),
    count=st.integers(0, 3),
    cuts=st.lists(st.floats(0, 1), max_size=6),
    limit=st.integers(40 * 4096, 60 * 4096),
)
def test_an_extent_table_gives_each_byte_its_place_or_is_refused(
    runs, entry_bytes, first, count, cuts, limit
):
    edges, entries = sorted(int(cut * entry_bytes) for cut in cuts), range(first, first + count)
    ranges = [(start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=False)]
    places = [at for start, extents in runs for at in range(start * 4096, (start + extents) * 4096)]
    stride = max(1, -(-entry_bytes // 4096)) * 4096
    wanted = [n * stride + at for n in entries for start, size in ranges for at in range(start, start + size)]
    table, ranges = np.array(runs, np.uint32).tobytes(), np.array(ranges, np.int64).reshape(-1, 2)
    if all(at < len(places) and places[at] < limit for at in wanted):
        found = locate(table, entry_bytes, entries, ranges, limit)
        assert [at for start, size in found for at in range(start, start + size)] == [
            places[n] for n in wanted
        ]
    else:
        with pytest.raises(ValueError, match="do not fit"):
            locate(table, entry_bytes, entries, ranges, limit)


@pytest.mark.parametrize("ranges", [[-1, 10], [0, -1], [2**63 - 1, 100], [0, 4097], [10, 10, 19, 1]])
def test_ranges_out_of_order_or_beyond_an_entry_are_refused(ranges):
    with pytest.raises(ValueError, match="do not fit"):
        locate(np.array([0, 9], np.uint32).tobytes(), 100, range(1), np.array(ranges).reshape(-1, 2), 1 << 20)


@pytest.mark.parametrize("lend", [False, True])
@pytest.mark.parametrize("gap", [0, 6])
def test_socket_transfers_checksum_both_ends_and_release_the_gil(lend, gap):
    # This is more than a socket buffers, so it ends only if two threads are in the kernel at once.
    sources = [random_bytes(3000, 1024 + gap)[:, :1024], random_bytes(1, 5_000_001)]
    targets = [np.zeros_like(source) for source in sources]
    sent, received = piece(*sources), piece(*targets)
    left, right = socket.socketpair()
    with left, right, ThreadPoolExecutor() as pool:
        sending = pool.submit(Mover().move, [sent], Packed(30, fd=left.fileno(), lend=lend), True)
        Mover().move([received], Packed(30, fd=right.fileno()), False)
        sending.result()
    assert all(map(np.array_equal, sources, targets))
    assert sent.sums.tolist() == received.sums.tolist() == [[kernels.crc32c(s.tobytes()) for s in sources]]


def test_lending_to_a_silent_or_closed_peer_raises_and_sends_no_signal():
    source, signals = random_bytes(1, 16 << 20), []
    before = signal.signal(signal.SIGPIPE, lambda *_: signals.append(1))
    left, right = socket.socketpair()
    with left:
        left.setblocking(False)
        with right, pytest.raises(TimeoutError):
            UNSTAGED.move([span_of(source)], Packed(0.05, fd=left.fileno(), lend=True), True)
        with pytest.raises(ConnectionError):
            UNSTAGED.move([span_of(source)], Packed(30, fd=left.fileno(), lend=True), True)
    signal.signal(signal.SIGPIPE, before)
    assert not signals


@pytest.mark.parametrize("own", [piece, span_of])
def test_a_silent_or_closed_peer_ends_a_transfer(own):
    target = np.zeros((1, 10), np.uint8)
    left, right = socket.socketpair()
    with right:
        with left, pytest.raises(TimeoutError):
            Mover().move([own(target)], Packed(0.01, fd=right.fileno()), False)
        with pytest.raises(ConnectionResetError):
            Mover().move([own(target)], Packed(30, fd=right.fileno()), False)
