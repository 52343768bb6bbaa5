"""`kvcairn record`"""

import contextlib
import gzip
import secrets
import sys
import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from kvcairn.protocol import admin_messages
from kvcairn_cli.admin.remote import DEFAULT_CACHE, CacheAddress, reach
from kvcairn_cli.common.options import CaFile, CredentialFile, Failure, seconds_option
from kvcairn_cli.common.signals import until_stopped

_PAUSE_SECONDS = 0.25


def record(
    file: Annotated[Path, typer.Argument(help="A new file; with .gz at its end, a compressed one.")],
    seconds: Annotated[float, seconds_option("For how long. Ctrl-C ends it early.")] = 3600,
    cache: CacheAddress = DEFAULT_CACHE,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Record a trace of lookups and stores for `kvcairn replay`: digests and sizes, no tokens."""
    count, dropped, missed = 0, 0, set[str]()
    if file.exists():
        raise Failure(f"cannot write {file}: it exists")
    request = admin_messages.Record(secrets.token_hex(8))
    with reach(cache, credential_file, ca_file) as remote, until_stopped() as stopped:
        answers = remote.ask(request, admin_messages.Recorded)
        print(f"Recording from {len(answers)} node(s) into {file}", file=sys.stderr, flush=True)
        end, over = time.monotonic() + seconds, False
        try:
            with gzip.open(file, "xb", 1) if file.suffix == ".gz" else open(file, "xb") as out:
                while not over:
                    over = stopped(0 if any(a.uses for a in answers.values()) else _PAUSE_SECONDS)
                    over |= time.monotonic() > end
                    answers = {}
                    with contextlib.suppress(Failure):  # Nodes may restart meanwhile.
                        answers = remote.ask(request, admin_messages.Recorded)
                    missed.update(remote.errors)
                    for answer in answers.values():
                        out.write(msgspec.json.Encoder().encode_lines(answer.uses))
                        count, dropped = count + len(answer.uses), dropped + answer.dropped
        except OSError as error:
            raise Failure(f"cannot write {file}: {error.strerror}") from error
    print(f"{count} lookups and stores are in {file}.")
    if dropped:
        print(f"{dropped} more came faster than they could be fetched.")
    if missed:
        print(f"Some are missing of {', '.join(sorted(missed))}, which did not always answer.")
