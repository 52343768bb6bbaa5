"""`kvcairn bench`"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from kvcairn.util.sizes import format_size
from kvcairn_cli.bench import limits, nodes
from kvcairn_cli.bench.cache import BenchTarget, cache_paths
from kvcairn_cli.bench.client_pool import ClientPool
from kvcairn_cli.bench.rounds import Path, figures, measure, table
from kvcairn_cli.bench.work import SHAPES, Work
from kvcairn_cli.common.options import CaFile, CredentialFile, Failure
from kvcairn_cli.common.output import AsJson, print_json
from kvcairn_cli.common.processes import start_node
from kvcairn_cli.common.signals import clean_up_on_sigterm

DEFAULT_BYTES = 384 << 20  # Of all clients together: well past a processor's caches.
# The clients' source and target, and the raw sender's, which it has twice while it starts.
COPIES = 4


def bench(
    cache: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The nodes to measure.  [default: one of its own]")
    ] = None,
    shape: Annotated[
        str,
        typer.Option(
            metavar="|".join(SHAPES),
            help="Llama-3-8B has 128 KiB a token. Qwen3.5-0.8B has 12 KiB a token and 19 MiB of state.",
        ),
    ] = "llama",
    tokens: Annotated[
        int | None, typer.Option(min=1, help="Of each client's sequence.  [default: 384 MiB in all]")
    ] = None,
    clients: Annotated[int, typer.Option(min=1, max=64, help="Processes that store and load at once.")] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="How often each path is timed.")] = 9,
    as_json: AsJson = False,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Measure loads and stores, beside this machine's memcpy and raw TCP."""
    work = _work(shape, tokens, clients)
    if cache is None and (credential_file or ca_file):
        raise Failure("--credential-file and --ca-file are for a cluster: give its --cache too")
    needed = COPIES * work.total + (nodes.host_bytes(work.total) if cache is None else 0)
    if needed > (available := nodes.available_memory()):
        sizes = f"{format_size(needed)} of memory, and {format_size(available)} is available"
        raise Failure(f"this needs {sizes}: try fewer --tokens or --clients")
    clean_up_on_sigterm()

    with contextlib.ExitStack() as stack:
        if cache is None:
            nodes.ignore_environment()
            node = stack.enter_context(start_node("--host-memory", nodes.host_bytes(work.total)))
            target = BenchTarget(node.address, nodes.new_model())
            paths = _measure(work, target, rounds, partial(nodes.purge, target))
        else:
            target = BenchTarget(
                cache, nodes.new_model(), {"credential_file": credential_file, "ca_file": ca_file}
            )
            nodes.require_answer(target)
            stored = format_size((rounds + 1) * work.total)
            nodes.say(f"Storing {stored} as the model {target.model}. A full cache evicts as much.")
            stack.callback(nodes.clean_up, target)
            # A node keeps every purge for good, so there is only the one at the end.
            paths = _measure(work, target, rounds, lambda: None)
    if "shm_load" not in paths:
        if cache is None:
            raise Failure("shm_load: the clients could not map the memory of the node")
        nodes.say("There is no shm_load: a node is on another host, or does not share its memory.")

    if as_json:
        about = {"shape": work.shape.name, "tokens": work.tokens, "clients": clients, "rounds": rounds}
        print_json(figures(paths) | about | {"bytes": work.total})
    else:
        print(f"{work}. Medians of {rounds} interleaved rounds:\n{table(paths)}")
        print("A load is match, transfer with checksums, and release. Every byte was compared afterwards.")
        print("memcpy and raw_tcp are this machine's own, the second over loopback.")


def _work(name: str, tokens: int | None, clients: int) -> Work:
    if not (shape := SHAPES.get(name)):
        raise Failure(f"--shape must be {' or '.join(SHAPES)}, not {name!r}")
    fitting = (DEFAULT_BYTES // clients - shape.state_bytes) // shape.token_bytes
    return Work(shape, tokens or max(64, fitting // 64 * 64), clients)


def _measure(work: Work, target: BenchTarget, rounds: int, forget: Callable[[], object]) -> dict[str, Path]:
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ClientPool(work.clients, work.size))
        own, used_shared_memory = cache_paths(pool, work, target, forget)
        paths = measure([limits.memcpy(pool), *limits.raw_streams(stack, pool), own], rounds)
        if not used_shared_memory():
            del paths["shm_load"]
        return paths
