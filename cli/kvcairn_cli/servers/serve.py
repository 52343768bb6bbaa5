"""`kvcairn serve`"""

import contextlib
import enum
import functools
import logging
import os
import signal
import sys
from typing import Annotated, Any

import typer

import kvcairn
from kvcairn.model.space import MAX_PAGE_TOKENS
from kvcairn.util.address import Address
from kvcairn.util.sizes import parse_size
from kvcairn_cli.common.imports import without_collections
from kvcairn_cli.common.options import (
    CaFile,
    CredentialFile,
    DiskDirectory,
    DiskSize,
    Failure,
    disk_bytes,
    parsed,
    require_engine,
)
from kvcairn_cli.servers.listening import DEFAULT_PORT, Host, Port, listen
from kvcairn_engine.roles import Role
from kvcairn_node.config import Config
from kvcairn_node.node import Node

log = logging.getLogger("kvcairn.engine")


class Dtype(enum.StrEnum):
    """The dtypes in which a model can be loaded."""

    AUTO = "auto"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


def serve(
    model: Annotated[str, typer.Argument(help="A Hugging Face model's name, or a folder.")],
    cache: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Cache nodes.  [default: $KVCAIRN_CACHE, or else an embedded one]"
        ),
    ] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Compute every prompt whole.")] = False,
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    revision: Annotated[str | None, typer.Option(help="The model's branch, tag or commit.")] = None,
    device: Annotated[str, typer.Option(help="The torch device.")] = "cpu",
    dtype: Annotated[
        Dtype, typer.Option(help="auto is float32 on a CPU, and else the model's own.")
    ] = Dtype.AUTO,
    page_tokens: Annotated[int, typer.Option(min=1, max=MAX_PAGE_TOKENS, help="Tokens in a page.")] = 64,
    role: Annotated[
        Role, typer.Option(help="prefill and decode engines stand behind `kvcairn route`.")
    ] = Role.COMBINED,
    prefill_chunk_size: Annotated[
        int | None,
        typer.Option(
            min=0, help="Tokens in a pass over a prompt: whole pages, or 0 for all.  [default: 512]"
        ),
    ] = None,
    draft_tokens: Annotated[
        int, typer.Option(min=0, max=16, help="Drafts from the model's MTP head for each pass.")
    ] = 0,
    max_running: Annotated[
        int, typer.Option(min=1, max=1024, help="Requests that run at once. The rest wait.")
    ] = 16,
    pool_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="For recent checkpoints on the device.  [default: by what is free]"
        ),
    ] = None,
    host_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The embedded node's host tier.  [default: 1Gi]")
    ] = None,
    disk: DiskDirectory = None,
    disk_size: DiskSize = None,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
    zone: Annotated[
        str | None, typer.Option(help="Prefer this zone's nodes.  [default: $KVCAIRN_ZONE]")
    ] = None,
) -> None:
    """Serve a transformers model through OpenAI's API, resuming from the cache."""
    if cache is not None and no_cache:
        raise Failure("give --cache or --no-cache, not both")
    if cache is None and not no_cache:
        cache = os.environ.get("KVCAIRN_CACHE") or None
    embed = cache is None and not no_cache
    if not embed and (host_memory or disk or disk_size):
        raise Failure(
            "--host-memory, --disk and --disk-size are for the embedded node, and there is none here"
        )
    if embed and (credential_file or ca_file or zone):
        raise Failure("--credential-file, --ca-file and --zone are for a cluster: give its --cache too")
    if role != Role.COMBINED and cache is None:
        raise Failure(f"--role {role} needs --cache, through which prefill hands over to decode")
    chunk = -(-512 // page_tokens) * page_tokens if prefill_chunk_size is None else prefill_chunk_size
    if chunk % page_tokens:
        raise Failure(
            f"--prefill-chunk-size must be 0 or a multiple of --page-tokens, {page_tokens}, not {chunk}"
        )
    pool_bytes = None
    if pool_memory is not None:
        pool_bytes = parsed("--pool-memory", functools.partial(parse_size, least=0), pool_memory)
    require_engine("kvcairn serve")
    # uvicorn raises the signal again once it has stopped, and the captures in hand must still be sent.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.ExitStack() as parts:
        listener, address = listen(host, port)
        parts.enter_context(listener)
        if embed:
            host_bytes = parsed("--host-memory", parse_size, host_memory or "1Gi")
            config = Config(Address("127.0.0.1", 0), None, host_bytes, disk, disk_bytes(disk, disk_size))
            cache = str(parts.enter_context(Node(config).start()).address)
        client = None
        if cache is not None:
            # An embedded node has no credentials and no TLS, whatever the environment says.
            access: dict[str, Any] = (
                {"credential": "", "ca_file": ""}
                if embed
                else {"credential_file": credential_file, "ca_file": ca_file}
            )
            connect = functools.partial(kvcairn.connect, engine=f"serve:{address.port}", zone=zone, **access)
            client = parts.enter_context(parsed("--cache", connect, cache))

        with without_collections():
            import transformers

            from kvcairn_engine.engine import Engine, Options
            from kvcairn_engine.errors import ModelError
            from kvcairn_engine.http.server import Server
            from kvcairn_engine.model.model import Model

        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        try:
            loaded = Model.load(model, revision, dtype.value, device)
            options = Options(role, page_tokens, chunk, draft_tokens, max_running, pool_bytes)
            engine = parts.enter_context(contextlib.closing(Engine(loaded, client, options)))
        except ModelError as error:
            raise Failure(str(error)) from error
        caching = (
            f"{'an embedded node' if embed else 'the cache'} at {cache}" if engine.checkpoints else "no cache"
        )
        log.info("listening on http://%s, serving %s with %s", address, model, caching)
        Server(engine, model).run([listener])
