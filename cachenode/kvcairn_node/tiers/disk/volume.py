"""One disk's files: one of extents, one of headers from which a restart rebuilds the index, and a log."""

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
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from kvcairn.util.sizes import format_size
from kvcairn_node.config import StartError
from kvcairn_node.index.allocation.disk_space import RUNS_IN_HEADER
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN, Runs, extents_for
from kvcairn_node.index.allocation.ranges import Ranges, joined
from kvcairn_node.index.records import EntryRecord
from kvcairn_node.tiers.disk import headers
from kvcairn_node.tiers.disk.headers import HEADER_BYTES
from kvcairn_node.tiers.disk.metadata_log import MetadataLog
from kvcairn_node.tiers.disk.packing import MOST_PACKED_BYTES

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


class Volume:
    """The files on one disk.

    Its callers number extents and slots through all the disks. In the files they start at 0, so that the
    disks may come in any order.
    """

    def __init__(self, directory: Path, size: int, number: int) -> None:
        self.directory = directory
        self.slots = size // _TABLE_SHARE // HEADER_BYTES
        self.extents = (size - size // _TABLE_SHARE) // EXTENT_BYTES
        self.damaged_headers = 0
        self._size = size
        self._first_slot, self._first_extent = number * self.slots, number * self.extents
        self._found_slots: set[int] = set()
        self._files = contextlib.ExitStack()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Raise an OSError as a StartError that names this disk."""
        try:
            yield
        except OSError as error:
            why = self._explain(error)
            raise StartError(f"cannot use the disk directory {self.directory}: {why}") from error

    def _explain(self, error: OSError) -> str:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            free = format_size(shutil.disk_usage(self.directory if self.directory.exists() else "/").free)
            return f"no space for --disk-size {format_size(self._size)} ({error.strerror}; {free} free)"
        if isinstance(error, FileExistsError):
            return "it is a file, not a directory"
        if isinstance(error, BlockingIOError):
            return "another node is using it"
        return str(error.strerror or error)

    def open(self) -> None:
        """Lock the files, and read the log."""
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

    def _move(self, call: _Vectored, pieces: Iterable[tuple[int, int]], memory: list[memoryview]) -> None:
        """Read or write the data file.

        Whole extents of aligned memory go past the page cache, which would only hold a second copy.
        """
        direct, start = self._direct, self._first_extent * EXTENT_BYTES
        pieces = [(offset - start, length) for offset, length in joined(pieces)]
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

    def read_entries(self, may_shrink: bool) -> list[EntryRecord]:
        """The entries that are whole, numbered as in the files until `keep_only`."""
        # In the order of writing. Of equal numbers, the lower slot counts as the later write.
        found = sorted(self._read_table(), key=lambda record: (record.sequence, -record.slot))
        self._found_slots = {record.slot for record in found}
        intact = _intact(found, os.fstat(self._data).st_size // EXTENT_BYTES)
        if may_shrink:
            intact = [record for record in _intact(intact, self.extents) if record.slot < self.slots]
        return intact

    def keep_only(self, records: list[EntryRecord]) -> None:
        """Erase all other entries, and number these as the callers do."""
        if dropped := self._found_slots - {record.slot for record in records}:
            self.erase(self._first_slot + slot for slot in dropped)
        self._found_slots = set()
        if self._table_is_longer():
            os.ftruncate(self._table, self.slots * HEADER_BYTES)
        for record in records if self._first_extent else ():
            record.slot += self._first_slot
            record.runs = _shifted(record.runs, self._first_extent)

    def sync_table(self) -> None:
        os.fsync(self._table)

    def _table_is_longer(self) -> bool:
        return os.fstat(self._table).st_size > self.slots * HEADER_BYTES

    def _read_table(self) -> list[EntryRecord]:
        records, blank, read_data = [], bytes(HEADER_BYTES), partial(os.pread, self._data)
        with open(self._table, "rb", buffering=1 << 20, closefd=False) as table:
            for slot, header in enumerate(iter(partial(table.read, HEADER_BYTES), b"")):
                if record := headers.unpack(slot, header, read_data):
                    records.append(record)
                elif header != blank:
                    self.damaged_headers += 1
        return records

    def refuse_to_lose(self, records: list[EntryRecord]) -> None:
        """Refuse a size that would cut off entries, since a mistyped one must not cost a warm cache."""
        if not self._table_is_longer() and os.fstat(self._data).st_size <= self.extents * EXTENT_BYTES:
            return
        extents = max((first + count for r in records for first, count in RUN.iter_unpack(r.runs)), default=0)
        slots = max((record.slot + 1 for record in records), default=0)
        if extents > self.extents or slots > self.slots:
            for_data = extents * EXTENT_BYTES * _TABLE_SHARE // (_TABLE_SHARE - 1)
            least = max(for_data, slots * HEADER_BYTES * _TABLE_SHARE)
            raise StartError(
                f"--disk-size {format_size(self._size)} would cut off pages stored in {self.directory}: "
                f"give at least {(least >> 20) + 1}Mi, empty the directory, or say --shrink-disk"
            )

    def resize(self) -> None:
        size, old_bytes = self.extents * EXTENT_BYTES, os.fstat(self._data).st_size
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

    def write(self, pieces: Iterable[tuple[int, int]], source: list[memoryview]) -> None:
        self._move(os.pwritev, pieces, source)

    def read(self, pieces: Iterable[tuple[int, int]], target: list[memoryview]) -> None:
        self._move(os.preadv, pieces, target)

    def put_headers(self, records: Iterable[EntryRecord]) -> None:
        slots, packed = [], []
        for record in records:
            runs = _shifted(record.runs, -self._first_extent)
            if (listing := headers.listing_offset(runs)) is not None:
                _transfer(os.pwritev, self._data, [(listing, len(runs))], [memoryview(runs)])
            slots.append(record.slot)
            packed.append(headers.pack(replace(record, runs=runs)))
        self._fill_slots(slots, b"".join(packed))

    def erase(self, slots: Iterable[int]) -> None:
        slots = sorted(set(slots))
        for at in range(0, len(slots), step := len(_ZEROS) // HEADER_BYTES):
            self._fill_slots(some := slots[at : at + step], _ZEROS[: len(some) * HEADER_BYTES])

    def _fill_slots(self, slots: list[int], content: bytes | memoryview) -> None:
        places = joined(((slot - self._first_slot) * HEADER_BYTES, HEADER_BYTES) for slot in slots)
        _transfer(os.pwritev, self._table, places, [memoryview(content)])

    def scrub(self, first: int, count: int) -> None:
        start = (first - self._first_extent) * EXTENT_BYTES
        end = start + count * EXTENT_BYTES
        if _fallocate(self._data, _ZERO_RANGE, start, end - start):
            for offset in range(start, end, len(_ZEROS)):
                zeros = _ZEROS[: end - offset]
                _transfer(os.pwritev, self._data, [(offset, len(zeros))], [zeros])

    def close(self) -> None:
        self._files.close()


def _shifted(runs: Runs, extents: int) -> Runs:
    return b"".join([RUN.pack(first + extents, count) for first, count in RUN.iter_unpack(runs)])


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
        frees_an_extent = extents_for(record.packed_size) < extents_for(record.size)
        if record.packed_size and not (frees_an_extent and record.size <= MOST_PACKED_BYTES):
            continue
        runs = list(RUN.iter_unpack(record.runs))
        # One more extent lists many runs.
        missing = extents_for(record.packed_size or record.size) + (len(runs) > RUNS_IN_HEADER)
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
