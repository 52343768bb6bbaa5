import dataclasses
import os
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from blake3 import blake3

import kvcairn
from kvcairn.model import hashing
from kvcairn.model.keys import Keys
from tests.support import ATTENTION, Run

DERIVE = """
import kvcairn
from kvcairn.model.keys import Keys
space = kvcairn.Space("org/name@1", kvcairn.Layout(4, 2, 64, "float16"), 4, settings={"b": 1.5, "a": [None]})
keys = Keys(space.info, range(10))
print(space.digest.hex(), keys.chain[-1].hex(), keys.checkpoint(10).hex())
"""
DERIVED = """
8a0176ee986ccab3bfef382e21c38924 fecd4a6ac8f0c030cd4cb6b5c17e9603 363e102a0481d3b6db174e9b6bd18acf
"""


@pytest.mark.parametrize("seed", ["1", "2"])
def test_keys_are_the_same_in_every_process(seed):
    printed = subprocess.check_output(
        [sys.executable, "-c", DERIVE], env=os.environ | {"PYTHONHASHSEED": seed}
    )
    assert printed.decode().split() == DERIVED.split()


def test_page_keys_are_blake3_s_own_at_every_page_size():
    tokens = np.random.default_rng(0).integers(0, 1 << 32, 1000, np.uint32)
    for size in (*range(1, 260), 507, 508, 1000):
        expected = [ATTENTION.digest]
        for end in range(size, 1001, size):
            expected.append(blake3(b"P" + expected[-1] + tokens[end - size : end].tobytes()).digest(16))
        assert Keys(msgspec.structs.replace(ATTENTION.info, page_tokens=size), tokens).chain == expected


@pytest.mark.parametrize(
    ("slices", "content_hash"),
    [
        (64, "a1d365667ed313db3af5aa04561de521"),
        (512, "61eb92d9c692776d9a5cc3e08be0069f"),
        (1280, "99bb109cb2aea32ad7de3e0b0e8ecebb"),
    ],
)
def test_seals_are_those_of_format_1_at_any_length(slices, content_hash):
    sums = np.tile(np.arange(slices, dtype=np.uint32), (3, 1))
    assert hashing.content_hashes(sums) == [bytes.fromhex(content_hash)] * 3


def test_every_field_makes_another_space():
    changes = [
        {},
        {"model": "test/attention@2"},
        {"page_tokens": 32},
        {"adapter": "a"},
        {"adapter": ""},
        {"salt": "a"},
        {"salt": b"a"},
        {"draft": "a"},
        {"strict": True},
        *(
            {"settings": s}
            for s in ({"a": 1}, {"a": 1.0}, {"a": True}, {"a": "1"}, {"a": ["x", "y"]}, {"a": ["xy"]})
        ),
        {"layout": kvcairn.Layout(2, 4, 64, "float16")},
        {"layout": kvcairn.Layout(4, 2, 64, "bfloat16")},
        {"layout": kvcairn.Layout(4, 2, 64, "float16", recurrent=True)},
        {"layout": kvcairn.Layout(groups=[kvcairn.Group(4, 2, 64, "float16", kind="mla")])},
    ]
    assert len({dataclasses.replace(ATTENTION, **change).digest for change in changes}) == len(changes)


def test_one_adapter_is_never_served_another_s_pages(node, connect):
    cache, run = connect(node), Run(64)
    run.store(cache, dataclasses.replace(ATTENTION, adapter="a@1"))
    spaces = [dataclasses.replace(ATTENTION, adapter=name) for name in ("b@1", None, "a@2", "a@1")]
    assert [run.resumes_at(cache, space) for space in spaces] == [0, 0, 0, 64]


def test_tokens_and_dtypes_may_be_spelled_in_any_way():
    spellings = [list(range(40)), range(40), np.arange(40, dtype=np.uint32), np.arange(40, dtype=">i8")]
    assert len({Keys(ATTENTION.info, tokens).checkpoint(40) for tokens in spellings}) == 1
    assert {kvcairn.Layout(4, 2, 64, dtype) for dtype in (np.float16, np.dtype("f2"))} == {ATTENTION.layout}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kvcairn.Layout(0, 2, 64, "float16"), "layers must be a whole number"),
        (lambda: kvcairn.Layout(4, 2, 64.0, "float16"), "head_size must be a whole number"),
        (lambda: kvcairn.Layout(4, 2, 64, "fp16"), "dtype 'fp16' is not one of"),
        (lambda: kvcairn.Layout(4, 2), "needs layers, kv_heads, head_size and dtype"),
        (lambda: kvcairn.Space("", ATTENTION.layout), "model must name the weights"),
        (lambda: kvcairn.Space("m@1", ATTENTION.layout, page_tokens=0), "page_tokens must be"),
        (lambda: kvcairn.Space("m@1", ATTENTION.layout, settings={"a": object()}), "not object"),
        (lambda: Keys(ATTENTION.info, [1, -1]), "from 0 to 2"),
        (lambda: Keys(ATTENTION.info, [1 << 32]), "from 0 to 2"),
        (lambda: Keys(ATTENTION.info, [[1, 2]]), "flat list of integers"),
        (lambda: Keys(ATTENTION.info, [1.5]), "flat list of integers"),
        (lambda: kvcairn.connect("https://127.0.0.1:1"), "is not an address"),
        (lambda: kvcairn.connect("127.0.0.1:70000"), "ports end at 65535"),
    ],
)
def test_a_bad_declaration_names_its_cause(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
