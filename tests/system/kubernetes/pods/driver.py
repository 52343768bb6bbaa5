"""Runs in a pod. It stores unique conversations, or looks them up and compares every byte."""

import base64
import itertools
import json
import os
import select
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import kvcairn

SPACE = kvcairn.Space("test/hybrid@1", kvcairn.Layout(2, 2, 32, "float16", recurrent=True), page_tokens=16)


def conversation(number):
    random = np.random.default_rng(number)
    length = 100 + number % 50
    kv = random.integers(0, 1 << 16, (2, 2, 2, length, 32), np.uint16).view(np.float16)
    return random.integers(0, 1 << 31, length).tolist(), kv, {"ssm": random.random(64)}


def store(cache, numbers):
    """For a new client the Secret may be late, and for a new cache its name."""
    deadline, stored = time.monotonic() + 120, 0
    for number in numbers:
        while (
            not (length := cache.store(SPACE, *conversation(number)).result()) and time.monotonic() < deadline
        ):
            time.sleep(0.2)
        stored += bool(length)
    return {"stored": stored}


def check(cache, numbers, pause=0.0):
    tally = Counter(lookups=len(numbers), hits=0, errors=0)
    for number in numbers:
        tokens, kv, state = conversation(number)
        with cache.match(SPACE, [*tokens, 1, 2, 3], request_id=f"request-{number}") as hit:
            try:
                if hit.length == len(tokens):
                    loaded, restored = hit.load()
                    assert (loaded.tobytes(), restored["ssm"].tobytes()) == (
                        kv.tobytes(),
                        state["ssm"].tobytes(),
                    )
                    tally["hits"] += 1
            except kvcairn.LoadFailed:
                tally["errors"] += 1
        time.sleep(pause)
    return tally


def load(cache, numbers):
    """Until its input ends. It never stores, so a hit is something that the cache kept."""
    print(json.dumps(check(cache, numbers)), flush=True)
    tally = Counter()
    while not select.select([sys.stdin], [], [], 0)[0]:
        tally.update(check(cache, numbers, 0.01))
    return tally


def fill(cache, nodes, count):
    """Evenly, so that nothing is evicted."""
    while len(kvcairn.cluster.placement.writable_peers(cache._cluster.peers())) < nodes:
        time.sleep(0.1)
    turns = itertools.count()
    kvcairn.cluster.placement.for_a_new_conversation = lambda peers, _: sorted(
        peers, key=lambda peer: peer.address
    )[next(turns) % len(peers)]
    return store(cache, range(count))


def serve(cache, stores, count):
    """As `load`, and now and then it stores one more conversation, from `count` on."""
    print(json.dumps(check(cache, range(count))), flush=True)
    tally, new = Counter(stored=0), list(range(count, count + stores))
    while True:
        turn = tally["lookups"]
        is_over = select.select([sys.stdin], [], [], 0.04)[0]
        if new and (is_over or turn % 100 == 99):
            tally.update(store(cache, [new.pop(0)]))
        elif is_over:
            return tally
        tally.update(check(cache, [turn % count]))


def knock(*_):
    """How a lookup ends with the connection Secret that is on the input."""
    with tempfile.TemporaryDirectory() as folder:
        for name, value in json.load(sys.stdin).items():
            Path(folder, name).write_bytes(base64.b64decode(value))
        os.environ["KVCAIRN_CONNECTION_DIR"] = folder
        cache = kvcairn.connect(os.environ["KVCAIRN_CACHE"], timeout=10)
        with cache, cache.match(SPACE, conversation(0)[0]) as hit:
            return hit.reason


if __name__ == "__main__":
    action, first, count = globals()[sys.argv[1]], int(sys.argv[2]), int(sys.argv[3])
    arguments = [first, count] if action in (fill, serve) else [range(first, first + count)]
    # Only `load` has the default deadline: the others run beside other tests.
    with kvcairn.connect(os.environ["KVCAIRN_CACHE"], timeout=1 if action is load else 10) as client:
        print(json.dumps(action(client, *arguments)))
