"""Traces of several kinds, each read as the lookups and stores that a node would see."""

import enum
import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from kvcairn.model import hashing
from kvcairn.model.identity import MAX_PAGES
from kvcairn.model.signals import NO_SIGNALS, Signals, signals_of
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Asked, Ended, Wrote
from kvcairn_cli.common.json_files import for_each_item, for_each_value
from kvcairn_cli.common.options import Failure
from kvcairn_node.index.allocation.extents import EXTENT_BYTES

Use: TypeAlias = Asked | Wrote | Ended
_Time: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e13)]
_Ids: TypeAlias = Annotated[list[int | str], msgspec.Meta(max_length=MAX_PAGES)]
_BlockTokens: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]

MOONCAKE_BLOCK_TOKENS = 512
_BAILIAN_BLOCK_TOKENS = 16
# Dynamo's names for Mooncake's fields.
_ALIASES = {"created_time": "timestamp", "input_tokens": "input_length", "output_tokens": "output_length"}
# Public traces have no sizes. With an extent for each token, nothing is rounded.
_TOKEN_BYTES = EXTENT_BYTES
_EARLIEST_UNIX_SECONDS, _LATEST_SECONDS = 1e9, 1e10
_LONGEST_MEAN_GAP_SECONDS = 100
_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")


class TimeUnit(enum.StrEnum):
    """The unit of a trace's timestamps."""

    SECONDS = "s"
    MILLISECONDS = "ms"


class _MooncakeRequest(msgspec.Struct):
    """A line of a Mooncake trace."""

    timestamp: _Time
    input_length: wire.Count
    hash_ids: _Ids
    output_length: wire.Count = 0


class _LmcacheLookup(msgspec.Struct):
    """A line of an LMCache trace."""

    timestamp: _Time
    seq_len: wire.Count
    chunk_size: _BlockTokens
    chunk_hashes: _Ids
    model_name: str = ""


class _AgentRequest(msgspec.Struct):
    """A request in an agent's trace."""

    t: _Time
    length: wire.Count | None = msgspec.field(name="in", default=None)
    out: wire.Count = 0
    hash_ids: _Ids | None = None
    stop: str | None = None
    api_time: _Time | None = None
    requests: "list[_AgentRequest] | None" = None  # A subagent's, with times from its own start.


class _AgentTrace(msgspec.Struct):
    """An agent's trace."""

    block_size: _BlockTokens
    requests: list[_AgentRequest]


class _TracePrompts:
    """Requests whose blocks have ids, within one name space. Only prompts are stored: outputs have no ids."""

    def __init__(self, name: str, block_tokens: int) -> None:
        self._space, self._block = hashing.digest(f"{name}/{block_tokens}".encode()), block_tokens
        self._tails: defaultdict[bytes, set[int]] = defaultdict(set)  # Lengths, by unfinished block.

    def uses(
        self, time: float, ids: list[int | str], length: int, generated: int, signals: Signals = NO_SIGNALS
    ) -> list[Use]:
        pages, tail = divmod(length, self._block)
        if not pages <= len(ids) <= pages + bool(tail):
            raise ValueError(f"{len(ids)} hashes do not fit {length} tokens in blocks of {self._block}")
        numbers = np.array(list(map(_number, ids)), "<u8")
        keys = hashing.page_keys(self._space, numbers.tobytes(), numbers.itemsize)
        checkpoint = None
        if len(ids) > pages:
            self._tails[keys[-1]].add(length)
            key = _checkpoint_key(keys[-1], length)
            checkpoint = wire.Checkpoint(key, length, tail * _TOKEN_BYTES, bytes(hashing.DIGEST_BYTES))
        fitting = {
            end: _checkpoint_key(key, end)
            for key in filter(self._tails.__contains__, keys)
            for end in self._tails[key]
            if end <= length
        }
        shape = time, "", b"".join(keys[: pages + 1]), self._block, False
        return [
            Asked(*shape, length, fitting),
            Wrote(*shape, self._block * _TOKEN_BYTES, checkpoint, b"", length, generated, signals),
        ]


def _number(block: int | str) -> int:
    if isinstance(block, str) and not block.removeprefix("-").isdecimal():
        block = int.from_bytes(hashing.digest(block.encode()))
    return int(block) & (1 << 64) - 1


def _checkpoint_key(block: bytes, length: int) -> bytes:
    return hashing.digest(block + b"%d" % length)


def _agent_uses(
    prompts: _TracePrompts, requests: list[_AgentRequest], start: float, session: str, stores_wait: bool
) -> Iterator[Use]:
    for number, request in enumerate(requests, 1):
        try:
            if request.requests is not None:
                yield from _agent_uses(
                    prompts, request.requests, start + request.t, f"{session}/{number}", stores_wait
                )
            elif request.length is None or request.hash_ids is None:
                raise ValueError('it needs "in" and "hash_ids", or else "requests"')
            else:
                # An empty reason is a class of its own: the request ended, and its record does not say how.
                signals = signals_of("unknown" if request.stop == "" else request.stop, session, None)
                asked, wrote = prompts.uses(
                    start + request.t, request.hash_ids, request.length, request.out, signals
                )
                wrote.time += (request.api_time or 0) * stores_wait
                yield from (asked, wrote)
        except ValueError as error:
            raise ValueError(f"request {number}: {error}") from error


def _checked(use: Use) -> Use:
    if isinstance(use, Ended):
        return use
    keys, rest = divmod(len(use.chain), hashing.DIGEST_BYTES)
    end = use.length if isinstance(use, Asked) else use.checkpoint.length if use.checkpoint else None
    if rest or (end is not None and end // use.page_tokens != keys - 1) or keys * use.page_tokens >= 1 << 32:
        raise ValueError("its chain does not fit its length")
    return use


class _Reader:
    """Turns the lines of any kind of trace into uses."""

    def __init__(self, block_tokens: int | None, time_unit: TimeUnit | None, stores_wait: bool) -> None:
        self._stores_wait = stores_wait
        self.uses: list[Use] = []
        self.assumed_milliseconds: list[float] = []
        self._block_tokens, self._time_unit = block_tokens, time_unit
        self._prompts = functools.cache(_TracePrompts)

    def take(self, value: Any) -> None:
        if isinstance(value, list):
            for_each_item(value, self.take)
            return
        try:
            uses = self._uses_in(value)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from error
        if not all(0 <= use.time < _LATEST_SECONDS for use in uses):
            raise ValueError("its time is out of range: is it in another unit?")
        self.uses += uses

    def _uses_in(self, item: Any) -> list[Use]:
        match item:
            case {"event": _, "format": newer} if newer != 1:
                raise ValueError(
                    f"it is recorded in format {newer!r:.20}, and this release reads 1: upgrade kvcairn"
                )
            case {"event": _}:
                return [_checked(msgspec.convert(item, Use, str_keys=True))]
            case {"requests": _}:
                agent = msgspec.convert(item, _AgentTrace, strict=False)
                name = f"agent {len(self.uses)}"  # Its ids are its own.
                return list(
                    _agent_uses(
                        _TracePrompts(name, agent.block_size), agent.requests, 0, name, self._stores_wait
                    )
                )
            case {"chunk_hashes": _}:
                lookup = msgspec.convert(item, _LmcacheLookup, strict=False)
                prompts = self._prompts(f"lmcache {lookup.model_name}", lookup.chunk_size)
                return prompts.uses(lookup.timestamp, lookup.chunk_hashes, lookup.seq_len, 0)
            case {"hash_ids": _, "chat_id": _}:
                return self._request_uses(item, "bailian", _BAILIAN_BLOCK_TOKENS, TimeUnit.SECONDS)
            case {"hash_ids": _}:
                return self._request_uses(item, "mooncake", MOONCAKE_BLOCK_TOKENS, TimeUnit.MILLISECONDS)
            case {"messages": _} | {"conversations": _}:
                raise ValueError("this is a dialogue, not a trace: `kvcairn demo --dialogues` plays it")
        raise ValueError('expected an object with "hash_ids", "chunk_hashes", "requests" or "event"')

    def _request_uses(self, item: Any, kind: str, block_tokens: int, unit: TimeUnit) -> list[Use]:
        """A request's uses, with the block size and the unit of its kind, unless the user gave others."""
        fields = {ours: item[theirs] for theirs, ours in _ALIASES.items() if theirs in item} | item
        request = msgspec.convert(fields, _MooncakeRequest, strict=False)
        if unit == TimeUnit.MILLISECONDS and not self._time_unit:
            self.assumed_milliseconds.append(request.timestamp)
        time = request.timestamp / (1 if (self._time_unit or unit) == TimeUnit.SECONDS else 1000)
        prompts = self._prompts(kind, self._block_tokens or block_tokens)
        try:
            return prompts.uses(time, request.hash_ids, request.input_length, request.output_length)
        except ValueError as error:
            raise ValueError(f"{error}; --block-tokens sets that size") from error


def _check_milliseconds(times: list[float]) -> None:
    """Refuse timestamps that look like seconds. Mooncake's are whole milliseconds, and count from 0."""
    first, last = min(times, default=0), max(times, default=0)
    odd = first if _EARLIEST_UNIX_SECONDS < first < _LATEST_SECONDS else next((t for t in times if t % 1), 0)
    if odd and 0 < last - first < _LONGEST_MEAN_GAP_SECONDS * (len(times) - 1):
        raise Failure(f"a timestamp such as {odd} may be seconds or milliseconds: give --time-unit s or ms")


def read_trace(
    paths: list[Path],
    block_tokens: int | None = None,
    time_unit: TimeUnit | None = None,
    stores_wait: bool = False,
) -> list[Use]:
    """All files as one trace, in order of time. A folder stands for the JSON files in it.

    With `stores_wait`, an agent's request is stored when its reply has ended, and not when it comes.
    """
    reader = _Reader(block_tokens, time_unit, stores_wait)
    for path in paths:
        inside = sorted(file for file in path.glob("*") if file.name.lower().endswith(_SUFFIXES))
        for file in inside if path.is_dir() else [path]:
            for_each_value(file, reader.take)
    if not any(isinstance(use, Asked) and use.length for use in reader.uses):
        raise Failure(f"there is no request in {', '.join(map(str, paths))}")
    _check_milliseconds(reader.assumed_milliseconds)
    return sorted(reader.uses, key=lambda use: use.time)


def bytes_a_token(uses: list[Use]) -> float:
    """A token's bytes in whole pages, on average over the stores."""
    sizes = [use.page_bytes / use.page_tokens for use in uses if isinstance(use, Wrote) and use.page_bytes]
    return sum(sizes) / len(sizes) if sizes else _TOKEN_BYTES
