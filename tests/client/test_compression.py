import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zstandard

from kvcairn.protocol import compression
from kvcairn.protocol.compression import DamagedBlock, compress, compress_into, decompress_into
from kvcairn_kernels import crc32c

MIB = 1 << 20


def floats(size, dtype="bfloat16", seed=0):
    """So many bytes of normally distributed numbers. The shorter formats are the longer ones, cut off."""
    numbers = np.random.default_rng(seed).standard_normal(size + 1, np.float32)
    forms = {
        "bfloat16": lambda: numbers.view(np.uint16)[1::2],
        "float16": lambda: numbers.astype(np.float16),
        "float8_e5m2": lambda: numbers.astype(np.float16).view(np.uint8)[1::2],
    }
    return forms[dtype]().tobytes()[:size]


def restored(packed, size):
    target = bytearray(size + 2)
    decompress_into(packed, memoryview(target)[1:-1])  # At an odd address.
    assert target[0] == target[-1] == 0
    return target[1:-1]


@pytest.mark.parametrize(("dtype", "ratio"), [("bfloat16", 1.45), ("float16", 1.15), ("float8_e5m2", 1.35)])
def test_floats_shrink_and_come_back(dtype, ratio):
    packed = compress(block := floats(200_000, dtype))
    assert len(block) / len(packed) > ratio
    assert restored(packed, len(block)) == block


@pytest.mark.parametrize("size", [4096, 4097, MIB - 1, MIB, MIB + 1, MIB + 2, 2 * MIB + 301])
def test_any_size_comes_back_from_any_offset(size):
    block = memoryview(floats(size + 1))[1:]
    assert restored(compress(block), size) == block


def test_noise_beside_floats_costs_only_its_own_bytes():
    block = np.random.default_rng(0).bytes(MIB) + floats(MIB)
    assert len(packed := compress(block)) < 1.7 * MIB
    assert restored(packed, len(block)) == block


@pytest.mark.parametrize("size", [0, 1, 100, 600, 5000, 3 * MIB])
def test_noise_is_given_up(size):
    assert compress(np.random.default_rng(0).bytes(size)) is None


def test_a_target_is_filled_only_if_it_has_room():
    packed = compress(block := floats(10_000))
    assert compress_into(block, bytearray(len(packed) - 1)) == 0
    assert compress_into(block, target := bytearray(len(packed))) == len(packed)
    assert target == packed


def test_every_flipped_byte_and_every_cut_is_an_error():
    packed = compress(floats(1500))
    flipped = [packed[:at] + bytes([packed[at] ^ 4]) + packed[at + 1 :] for at in range(len(packed))]
    for damaged in [*flipped, *(packed[:at] for at in range(len(packed))), packed + b"\0"]:
        with pytest.raises(DamagedBlock):
            restored(damaged, 1500)
    with pytest.raises(DamagedBlock, match="holds 1500 bytes where 1502 belong"):
        restored(packed, 1502)


@pytest.mark.parametrize("plane", [b"", b"no frame at all", zstandard.compress(bytes(499))])
def test_a_bad_plane_with_a_good_checksum_is_an_error(plane):
    body = struct.pack("<II", 500, len(plane)) + bytes(500) + plane
    with pytest.raises(DamagedBlock):
        restored(struct.pack("<4sQI", b"KVZ1", 1000, crc32c(body)) + body, 1000)


def test_threads_do_not_share_their_scratch_memory():
    blocks = [floats(300_000, seed=seed) for seed in range(4)] * 8
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda block: restored(compress(block), len(block)), blocks)) == blocks


def test_without_zstandard_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    monkeypatch.setattr(compression, "is_available", compression.is_available.__wrapped__)
    assert not compression.is_available()
    with ThreadPoolExecutor(1) as pool, pytest.raises(ModuleNotFoundError, match="pip install zstandard"):
        pool.submit(compress, bytes(4096)).result()
