"""Fuzz one parser with atheris: `python -m tests.system.fuzz TARGET [libFuzzer's flags]`.

Most inputs are MessagePack lists, changed a value at a time, so that they pass framing and checksums.
"""

import importlib
import logging
import os
import random
import sys
import tempfile
from pathlib import Path

import atheris
import msgspec

from tests.system.fuzz import TARGETS

_NUMBERS = [0, 1, 2, 3, 7, 8, 9, 255, 4096, -1, 2**16, 2**31, 2**32 - 1, 2**32, 2**40, 2**63 - 1, 2**64 - 1]
_OTHERS = [None, True, b"", "", [], {}, 0.0, 1e-9, 1e300, float("inf"), float("nan")]


def _mutated(value, chance):
    if isinstance(value, list | dict) and value and chance.random() < 0.97:
        at, roll = (
            chance.choice(list(value) if isinstance(value, dict) else range(len(value))),
            chance.random(),
        )
        if roll < 0.1:
            del value[at]
        elif roll < 0.2 and isinstance(value, list):
            value.insert(chance.randrange(len(value) + 1), value[at])
        else:
            value[at] = _mutated(value[at], chance)
        return value
    if chance.random() < 0.05:
        return chance.choice(_OTHERS)
    match value:
        case bool():
            return not value
        case int():
            return chance.choice([*_NUMBERS, min(value + 1, 2**63), max(value - 1, -1), value // 2])
        case bytes() if chance.random() < 0.4 and value:  # A record of fixed size.
            return atheris.Mutate(value, len(value)).ljust(len(value), b"\0")
        case bytes() if chance.random() < 0.3:  # A list of digests.
            return chance.choice([value[:-16], value[16:], value + value[:16], value + value[-16:]])
        case bytes():
            return atheris.Mutate(value, len(value) + 16)
        case str():
            return atheris.Mutate(value.encode(), len(value) + 70).decode(errors="ignore")
    return chance.choice(_OTHERS)


def _items(data):
    try:
        items = msgspec.msgpack.decode(data, type=list)
        msgspec.json.encode(items)
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError):
        return [data]
    return items


def _mutate(data, most, seed):
    chance = random.Random(seed)
    if chance.random() < 0.1:
        return atheris.Mutate(data, most)
    return msgspec.msgpack.encode(_mutated(_items(data), chance))[:most]


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    logging.disable()
    packages = ["kvcairn", "kvcairn_node", "kvcairn_cli"]
    with atheris.instrument_imports(include=packages):
        module = importlib.import_module(f"tests.system.fuzz.{sys.argv[1]}")
    if not os.environ.get("FUZZ_FOLDER"):  # libFuzzer ends its process without any clean-up.
        sys.exit("Set FUZZ_FOLDER to a folder for the corpus and the findings, as `make fuzz` does.")
    folder = Path(os.environ["FUZZ_FOLDER"], sys.argv[1])
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    examples, attempt = module.prepare(Path(tempfile.mkdtemp(dir=folder)))
    for number, example in enumerate(examples):
        (corpus / f"example-{number}").write_bytes(msgspec.msgpack.encode(example))
    limits = ["-timeout=30", "-malloc_limit_mb=512", "-max_len=100000", f"-artifact_prefix={folder}/"]
    inputs = [] if any(not word.startswith("-") for word in sys.argv[2:]) else [str(corpus)]
    atheris.Setup(
        [sys.argv[0], *limits, *sys.argv[2:], *inputs], lambda d: attempt(_items(d)), custom_mutator=_mutate
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
