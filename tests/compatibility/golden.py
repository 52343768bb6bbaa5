"""The golden files' own form: JSON lines, with bytes in hex."""

import json
from pathlib import Path

from kvcairn.model import hashing
from kvcairn.model.keys import Keys
from tests.compatibility import samples

FORMAT_1 = Path(__file__).with_name("format-1")


def write(file, values):
    file.write_text(
        "".join(json.dumps(value, default=lambda raw: {"hex": raw.hex()}) + "\n" for value in values)
    )


def read(file):
    def decoded(value):
        return bytes.fromhex(value["hex"]) if value.keys() == {"hex"} else value

    return [json.loads(line, object_hook=decoded) for line in file.read_text().splitlines()]


def digests():
    """Seals, versions, scopes and object keys are in the stored records."""
    for name, (space, media, *_) in samples.SEQUENCES.items():
        keys = Keys(space.info, samples.TOKENS, media)
        yield {
            "of": name,
            "chain": keys.chain,
            "checkpoint": keys.checkpoint(keys.length),
            "opening": keys.opening,
        }
    yield {"of": "a credential", "proof": hashing.proof(samples.CREDENTIAL, bytes(range(32)))}
