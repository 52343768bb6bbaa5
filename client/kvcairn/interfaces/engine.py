"""What an engine may use beyond the public API.

Most functions here are for one that keeps copies of what it stored, and must know whether a hit is the same
version. A connector may also use `Cache.outcomes` and `Hit.reported_to` to report what became of a request,
`Cache.watch` to learn when its saves move or go,
`Ticket.first` and `Ticket.checkpoint_bytes` to see what a transfer moves, and the sizes of a `Group`.
"""

from collections.abc import Hashable
from typing import Any

import msgspec

import kvcairn_kernels as kernels
from kvcairn.memory.arrays import PagedArrays
from kvcairn.model import hashing
from kvcairn.model.identity import as_label
from kvcairn.model.keys import Keys, Media
from kvcairn.model.space import Space
from kvcairn.model.ticket import Ticket
from kvcairn.transfer.hit import Hit
from kvcairn.watch import Whereabouts as Whereabouts


def version_of_hit(hit: Hit) -> Hashable:
    """What identifies a hit: its tokens, the bytes of its whole pages, and the run that computed the rest."""
    return hit.keys.checkpoint(hit.length), hit.history.version, hit.origins[-1][1].run


def version_of_own(
    space: Space, tokens: Any, media: Media, kv: Any, after: Hit | None, run: str
) -> tuple[Hashable, list[bytes]]:
    """What `version_of_hit` gives for a hit on these very bytes, and the content hashes of their pages."""
    keys, content_hashes = Keys(space.info, tokens, media), after.loaded_hashes if after else []
    kernels.checksum(
        pages := PagedArrays(space, kv, keys.length).pages(
            len(content_hashes), keys.pages - len(content_hashes)
        )
    )
    content_hashes, version = content_hashes + hashing.content_hashes(pages.sums), space.digest
    for key, content_hash in zip(keys.chain[1:], content_hashes, strict=True):
        version = hashing.version(version, key, content_hash)
    return (keys.checkpoint(keys.length), version, as_label(run)), content_hashes


def take_as_loaded(hit: Hit, content_hashes: list[bytes]) -> None:
    """Mark a hit as loaded, so that a store `after` it keeps its origins and checks no page again."""
    hit.loaded_hashes = content_hashes


def first_pages(hit: Hit, pages: int) -> Ticket:
    """A ticket for only so many of a hit's pages, and not its checkpoint. It lasts as long as the hit."""
    length = pages * hit.keys.space.page_tokens
    if hit.ticket is None or not 0 < length <= hit.length:
        raise ValueError(f"a hit of {hit.length} tokens has no first {pages} pages")
    return msgspec.structs.replace(hit.ticket, length=length, key=hit.keys.chain[pages], checkpoint_bytes=0)
