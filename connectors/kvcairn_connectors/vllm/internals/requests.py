"""What of a request decides its KV, besides its tokens. Each such thing is in the key, or gated."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3
from vllm.v1.request import RequestStatus

from kvcairn.model.signals import stop_after
from kvcairn_connectors.gates import Gate

_CONTENT_HASH = "content:"
_CUT = "_p_side_truncated"  # NIXL's connector cuts a prompt as we do, and marks it so.
_FOR_CONNECTORS = ("kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode", "session_id")
_HINTS_PROTOCOL, _MOST_ACTIONS = "0.1", 16
_RETAIN_SECONDS = 300.0  # vLLM's default.


class MediaItem(NamedTuple):
    """An image or sound, for which the tokens from `start` to `end` stand."""

    start: int
    end: int
    hash: str  # vLLM's.
    data: Any  # None unless its content is here, and its hash claims to be of that.


class Hints(NamedTuple):
    """What a request's `session_id` and `kv_hints` say."""

    session: str = ""
    keep_seconds: float | None = None
    ended: tuple[str, ...] = ()  # Other sessions.


def hints_of(request: Any) -> Hints:
    """Read the actions of vLLM's own offloading. A lease is a session, and what is malformed is left out.

    A release only takes back a hint to keep: routers send one when the next turn has come.
    """
    named = session = request.session_id if isinstance(request.session_id, str) else ""
    envelope, kept, ended, is_disposable = request.kv_hints, dict[str, float](), dict[str, None](), False
    is_known = envelope and envelope.protocol_version == _HINTS_PROTOCOL
    for action in envelope.actions[:_MOST_ACTIONS] if is_known else ():
        kind, payload = action.action_type, action.payload
        lease, seconds = payload.get("lease_id"), payload.get("ttl_s")
        lease = named if lease is None and kind != "cpu.invalidate" else lease
        seconds = _RETAIN_SECONDS if seconds is None else seconds
        if action.action_version.partition(".")[0] != "1":
            continue
        if kind == "cpu.invalidate" and "scope" in payload:
            is_disposable |= payload["scope"] == "request" and "lease_id" not in payload
        elif not (lease and isinstance(lease, str)):
            continue
        elif kind == "cpu.retain" and type(seconds) in (int, float) and seconds > 0:
            session, kept[lease] = session or lease, max(seconds, kept.get(lease, 0))
        elif kind in ("cpu.release", "cpu.invalidate"):
            kept.pop(lease, None)
            if kind == "cpu.invalidate":
                ended[lease] = None
    if is_disposable:  # Outside its session, which goes on.
        return Hints("", 0, tuple(ended))
    keep = max(kept.values(), default=0 if session in ended else None)
    return Hints(session, keep, tuple(ended.keys() - {session}))


def finish_of(request: Any) -> str:
    """Why it ended, or "" while it runs. Tool calls are parsed in another process, and look like a stop."""
    if request.status == RequestStatus.FINISHED_STOPPED:
        return stop_after(request.output_token_ids[-2:])
    if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
        return "length"
    return "abort" if request.is_finished() else ""


def check_request(request: Any) -> None:
    if request.prompt_embeds is not None or request.prompt_token_ids is None:
        raise Gate("prompt_embeddings", "the prompt has no token ids to be found by")
    if request.resumable:
        raise Gate("streaming_input", "the prompt changes while it runs")


def extras_of(request: Any) -> str:
    """Its `vllm_xargs`, from which some models take their attention mask."""
    extras = request.sampling_params.extra_args or {}
    own = {name: value for name, value in extras.items() if name not in _FOR_CONNECTORS}
    return json.dumps(own, sort_keys=True, default=repr) if own else ""


def media_of(config: Any, request: Any) -> list[MediaItem]:
    media, items = config.model_config.multimodal_config, []
    # With its own caches off, vLLM numbers the items instead, and other replicas use the same numbers.
    hashes = config.cache_config.enable_prefix_caching or media.mm_processor_cache_gb
    is_here = media.mm_processor_cache_type != "shm" or not media.mm_processor_cache_gb
    for item in request.mm_features:
        name, place = item.mm_hash or "", item.mm_position
        is_known = hashes and is_here and name.startswith(_CONTENT_HASH) and not item.is_metadata_only
        items.append(
            MediaItem(place.offset, place.offset + place.length, name, item.data if is_known else None)
        )
    return items


def digest_of(item: MediaItem) -> str:
    """The hash of an item's content, or "" if that cannot be read. It is slow."""
    # vLLM's cache gives the same object to each request with that hash.
    if item.data and not hasattr(item.data, "kvcairn_digest"):
        with contextlib.suppress(TypeError, RuntimeError):
            _hash(hasher := blake3(), item.data.get_data())
            item.data.kvcairn_digest = hasher.hexdigest(16)
    return getattr(item.data, "kvcairn_digest", "")


def _hash(hasher: blake3, value: Any) -> None:
    if isinstance(value, dict):
        value = sorted(value.items())
    if isinstance(value, list | tuple):
        hasher.update(b"%d items" % len(value))
        for each in value:
            _hash(hasher, each)
    elif isinstance(value, int | float | str):
        hasher.update(repr(value).encode() + b"\0")
    elif getattr(value, "is_cpu", False):
        hasher.update(f"{value.dtype} {tuple(value.shape)}".encode())
        hasher.update(value.contiguous().view(-1).view(sys.modules["torch"].uint8).numpy().data)
    else:
        raise TypeError(type(value))


def has_ended_well(request: Any) -> bool:
    return request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


def has_failed(request: Any) -> bool:
    return bool(request.status == RequestStatus.FINISHED_ERROR)


def settled_tokens(request: Any) -> int:
    """The request's tokens whose step has ended."""
    return int(request.num_computed_tokens - request.num_in_flight_tokens)


def keep_state_at(request: Any, length: int) -> None:
    """Have vLLM keep the state at this length, and offer it to be saved."""
    request.shared_prefix_boundary = max(request.shared_prefix_boundary, length)


def cut_last_token(config: Any, request: Any, hash_block: int) -> None:
    if not request.kv_transfer_params.get(_CUT):
        request.kv_transfer_params[_CUT] = True
        del request.prompt_token_ids[-1], request._all_token_ids[-1]
        request.num_prompt_tokens, request.max_tokens = request.num_prompt_tokens - 1, 1
        request.truncate_block_hashes(hash_block, config.num_hash_lookahead_tokens)


def adapter_folder(path: str) -> Path:
    """An adapter's folder. One from the hub is downloaded."""
    from vllm.lora.utils import get_adapter_absolute_path  # Slow to import.

    return Path(get_adapter_absolute_path(path))
