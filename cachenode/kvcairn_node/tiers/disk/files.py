"""The disk tier: one file of extents, and one of headers from which a restart rebuilds the index.

Data is written before its header, and a header is erased before its extents are reused, so killing the node
loses only the entry in hand. Nothing is synced: what a power cut tears fails its checksum and is a miss.
"""

import contextlib
import ctypes
import errno
import fcntl
import logging
import mmap
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Self

from kvcairn.util.sizes import format_size
from kvcairn_node.config import Config, StartError
from kvcairn_node.index.allocation.disk_space import RUNS_IN_HEADER
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN, Runs, extents_for, spans
from kvcairn_node.index.allocation.ranges import Ranges
from kvcairn_node.index.records import EntryRecord, resumable
from kvcairn_node.tiers.disk import headers
from kvcairn_node.tiers.disk.headers import HEADER_BYTES
from kvcairn_node.tiers.disk.metadata_log import MetadataLog

log = logging.getLogger("kvcairn.node")

FORMAT = 1
# The part of the budget that is kept for headers: one for each 12 KiB.
_TABLE_SHARE = 32
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
_ZERO_RANGE = 0x10  # FALLOC_FL_ZERO_RANGE
_ZEROS = memoryview(bytes(1 << 20))
_LIBC = ctypes.CDLL(None, use_errno=True)
_MAX_BUFFERS = 1024  # IOV_MAX
_Vectored = Callable[[int, list[memoryview], int], int]  # os.preadv or os.pwritev


class Disk:
    """The disk tier's files."""

    def __init__(self, directory: Path, size: int) -> None:
        self.directory = directory
        self.slots = size // _TABLE_SHARE // HEADER_BYTES
        self.extents = (size - size // _TABLE_SHARE) // EXTENT_BYTES
        self.damaged_headers = 0
        self._size = size
        self._files = contextlib.ExitStack()

    def open(self, may_shrink: bool = False) -> Self:
        """Lock and size the files, and read the entries in them into `recovered`. Raises StartError."""
        try:
            self._open()
            self.recovered = self._recover(may_shrink)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise StartError(
                    f"cannot use the disk directory {self.directory}: {self._explain(error)}"
                ) from error
            raise
        self._sequence = self.recovered[-1].sequence if self.recovered else 0
        return self

    def _explain(self, error: OSError) -> str:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            free = format_size(shutil.disk_usage(self.directory if self.directory.exists() else "/").free)
            return f"no space for --disk-size {format_size(self._size)} ({error.strerror}; {free} free)"
        if isinstance(error, FileExistsError):
            return "it is a file, not a directory"
        if isinstance(error, BlockingIOError):
            return "another node is using it"
        return str(error.strerror or error)

    def _open(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        for name in os.listdir(self.directory):
            if (newer := re.fullmatch(r"kvcairn-v(\d+)\.headers", name)) and int(newer[1]) > FORMAT:
                raise StartError(
                    f"{self.directory} holds format {newer[1]} and this release reads up to {FORMAT}: "
                    "upgrade kvcairn or choose another directory. Nothing was changed"
                )
        self._table = self._open_file("headers")
        fcntl.flock(self._table, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._data = self._open_file("data")
        try:
            self._direct: int | None = self._open_file("data", os.O_RDWR | os.O_DIRECT)
        except OSError as error:
            self._use_page_cache(error)
        self.metadata = MetadataLog(self.directory / f"kvcairn-v{FORMAT}.notes").read()

    def _open_file(self, suffix: str, flags: int = os.O_RDWR | os.O_CREAT) -> int:
        fd = os.open(self.directory / f"kvcairn-v{FORMAT}.{suffix}", flags, 0o600)
        self._files.callback(os.close, fd)
        return fd

    def _use_page_cache(self, error: OSError) -> None:
        log.info("%s takes no direct I/O (%s), so the page cache is used", self.directory, error.strerror)
        self._direct = None

    def _move(self, call: _Vectored, pieces: Ranges, memory: list[memoryview]) -> None:
        """Read or write the data file.

        Whole extents of the arena go past the page cache, which would only hold a second copy.
        """
        direct = self._direct
        if direct is not None and all(
            isinstance(view.obj, mmap.mmap) and not len(view) % EXTENT_BYTES for view in memory
        ):
            try:
                return _transfer(call, direct, pieces, memory)
            except OSError as error:
                if error.errno != errno.EINVAL:  # Some file systems refuse it only now.
                    raise
                self._use_page_cache(error)
        return _transfer(call, self._data, pieces, memory)

    def open_to_read(self) -> int:
        """The data file, for an engine that reads its own slices. It is closed with the disk."""
        return self._open_file("data", os.O_RDONLY)

    def _recover(self, may_shrink: bool) -> list[EntryRecord]:
        # In the order of writing. Of equal numbers, the lower slot counts as the later write.
        found = sorted(self._read_table(), key=lambda record: (record.sequence, -record.slot))
        data_bytes = os.fstat(self._data).st_size
        intact = _intact(found, data_bytes // EXTENT_BYTES)
        if may_shrink:
            intact = [record for record in _intact(intact, self.extents) if record.slot < self.slots]
        records = resumable(intact, self.metadata.spaces)
        table_is_longer = os.fstat(self._table).st_size > self.slots * HEADER_BYTES
        if table_is_longer or data_bytes > self.extents * EXTENT_BYTES:
            self._refuse_to_lose(records)
        self._resize(data_bytes)
        if len(records) < len(found):
            self.erase({record.slot for record in found} - {record.slot for record in records})
        if table_is_longer:
            os.ftruncate(self._table, self.slots * HEADER_BYTES)
        roots = {record.scope + record.parent_version for record in records if record.is_first}
        self.metadata.compact(roots, lambda: self.metadata.rules)
        return records

    def _read_table(self) -> list[EntryRecord]:
        records, blank, read_data = [], bytes(HEADER_BYTES), partial(os.pread, self._data)
        with open(self._table, "rb", buffering=1 << 20, closefd=False) as table:
            for slot, header in enumerate(iter(partial(table.read, HEADER_BYTES), b"")):
                if record := headers.unpack(slot, header, read_data):
                    records.append(record)
                elif header != blank:
                    self.damaged_headers += 1
        return records

    def _refuse_to_lose(self, records: list[EntryRecord]) -> None:
        """Refuse a size that would cut off entries, since a mistyped one must not cost a warm cache."""
        extents = max((first + count for r in records for first, count in RUN.iter_unpack(r.runs)), default=0)
        slots = max((record.slot + 1 for record in records), default=0)
        if extents > self.extents or slots > self.slots:
            for_data = extents * EXTENT_BYTES * _TABLE_SHARE // (_TABLE_SHARE - 1)
            least = max(for_data, slots * HEADER_BYTES * _TABLE_SHARE)
            raise StartError(
                f"--disk-size {format_size(self._size)} would cut off pages stored in {self.directory}: "
                f"give at least {(least >> 20) + 1}Mi, empty the directory, or say --shrink-disk"
            )

    def _resize(self, old_bytes: int) -> None:
        size = self.extents * EXTENT_BYTES
        if size <= old_bytes:
            os.ftruncate(self._data, size)
            return
        # Checked first, since a failing reservation would fill the file system for a moment.
        if size - old_bytes > shutil.disk_usage(self.directory).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            os.posix_fallocate(self._data, old_bytes, size - old_bytes)
            _reserve_past_end(self._table, self.slots * HEADER_BYTES)
        except OSError:
            os.ftruncate(self._data, old_bytes)
            raise

    def write(self, record: EntryRecord, source: list[memoryview]) -> None:
        """Write an entry's bytes, and then its header. One thread at a time may write and erase."""
        self._move(os.pwritev, list(spans(record.runs, sum(map(len, source)))), source)
        if (listing := headers.listing_offset(record.runs)) is not None:
            _transfer(os.pwritev, self._data, [(listing, len(record.runs))], [memoryview(record.runs)])
        self._sequence += 1
        record.sequence = self._sequence
        self._put_header(record.slot, headers.pack(record))

    def erase(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._put_header(slot, bytes(HEADER_BYTES))

    def scrub(self, runs: Runs) -> None:
        """Zero these runs, so that the file no longer has the bytes of entries that are gone."""
        for first, count in RUN.iter_unpack(runs):
            start, end = first * EXTENT_BYTES, (first + count) * EXTENT_BYTES
            if _fallocate(self._data, _ZERO_RANGE, start, end - start):
                for offset in range(start, end, len(_ZEROS)):
                    zeros = _ZEROS[: end - offset]
                    _transfer(os.pwritev, self._data, [(offset, len(zeros))], [zeros])

    def _put_header(self, slot: int, header: bytes) -> None:
        _transfer(os.pwritev, self._table, [(slot * HEADER_BYTES, HEADER_BYTES)], [memoryview(header)])

    def read(self, pieces: Iterable[tuple[int, int]], target: list[memoryview]) -> None:
        self._move(os.preadv, list(pieces), target)

    def close(self) -> None:
        self._files.close()


def open_disk(config: Config) -> Disk | None:
    """The node's disk tier, if it has one. Raises StartError."""
    return Disk(config.disk, config.disk_bytes).open(config.shrink_disk) if config.disk else None


def _fallocate(fd: int, mode: int, offset: int, size: int) -> int:
    """Call fallocate(2). Returns the error's number, or 0."""
    failed = _LIBC.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size))
    return ctypes.get_errno() if failed else 0


def _reserve_past_end(fd: int, size: int) -> None:
    """Reserve space where the file system can.

    The table stays as short as what it holds, which a restart reads.
    """
    if (number := _fallocate(fd, _KEEP_SIZE, 0, size)) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(number, os.strerror(number))


def _intact(records: list[EntryRecord], extents: int) -> list[EntryRecord]:
    """The records whose extents fit their size and the data file, and have not been taken by a later one."""
    taken = bytearray(extents)
    kept = []
    for record in reversed(records):
        runs = list(RUN.iter_unpack(record.runs))
        missing = extents_for(record.size) + (len(runs) > RUNS_IN_HEADER)  # One more lists them.
        for first, count in runs:
            if not count or first + count > extents or taken.find(1, first, first + count) >= 0:
                break
            missing -= count
        else:
            apart = len(runs) == 1 or all(sum(a) <= b[0] for a, b in pairwise(sorted(runs)))
            if apart and not missing:
                for first, count in runs:
                    taken[first : first + count] = b"\1" * count
                kept.append(record)
    return kept[::-1]


def _transfer(call: _Vectored, fd: int, pieces: Ranges, memory: list[memoryview]) -> None:
    """Vectored I/O between pieces of a file and pieces of memory that are cut differently."""
    views = deque(memory)
    for offset, length in pieces:
        end = offset + length
        while offset < end:
            batch: list[memoryview] = []
            wanted = end - offset
            for view in views:
                if not wanted or len(batch) == _MAX_BUFFERS:
                    break
                batch.append(view[:wanted])
                wanted -= len(batch[-1])
            moved = call(fd, batch, offset)
            if not moved:
                raise OSError(errno.EIO, "the file is shorter than its headers say")
            offset += moved
            while views and moved >= len(views[0]):
                moved -= len(views.popleft())
            if moved:
                views[0] = views[0][moved:]
