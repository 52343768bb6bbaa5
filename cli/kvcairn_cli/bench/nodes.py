"""The cache under test: a node of the benchmark's own, or a user's cluster."""

import os
import secrets
import sys
from pathlib import Path

from kvcairn.interfaces.admin import purge_cluster
from kvcairn.protocol import messages as wire
from kvcairn_cli.admin.remote import reach
from kvcairn_cli.bench.cache import BenchTarget
from kvcairn_cli.common.options import Failure


def new_model() -> str:
    return f"kvcairn-bench@{secrets.token_hex(6)}"


def host_bytes(total: int) -> int:
    """Room for `total` bytes, with their checksums and what a load stages."""
    return total * 5 // 4 + (64 << 20)


def available_memory() -> int:
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return int(sizes["MemAvailable:"]) << 10


def ignore_environment() -> None:
    """Clear the variables through which our own node would use the user's Redis, S3, credential or CA."""
    tiers = "REDIS", "S3", "S3_SIZE", "S3_ENDPOINT", "S3_REGION"
    for name in (*tiers, "CONNECTION_DIR", "CREDENTIAL", "CREDENTIAL_FILE", "CA_FILE", "SHARED_MEMORY_DIR"):
        os.environ.pop(f"KVCAIRN_{name}", None)


def require_answer(target: BenchTarget) -> None:
    """Check that the cache answers, with a request that any tenant may make."""
    credential_file, ca_file = map(target.access.get, ("credential_file", "ca_file"))
    with reach(target.address, credential_file, ca_file, and_peers=False) as remote:
        remote.ask(wire.Ping(), wire.Pong)


def purge(target: BenchTarget) -> None:
    credential_file, ca_file = map(target.access.get, ("credential_file", "ca_file"))
    with reach(target.address, credential_file, ca_file) as remote:
        done = purge_cluster(remote.cluster, model=target.model)
    if errors := done.unreachable | done.warnings:
        raise Failure("; ".join(f"{node}: {why}" for node, why in errors.items()))


def clean_up(target: BenchTarget) -> None:
    try:
        purge(target)
    except Failure as error:
        say(f"What was stored is left to eviction, or to `kvcairn purge --model {target.model}` ({error}).")
    else:
        say("What was stored has been purged.")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
