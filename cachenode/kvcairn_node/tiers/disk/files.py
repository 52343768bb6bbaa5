"""The disk tier: the files on all of a node's disks, as one row of extents and one of slots.

Data is written before its header, and a header is erased before its extents are reused, so killing the node
loses only the entries in hand. Nothing is synced: what a power cut tears fails its checksum and is a miss.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Self

from kvcairn.util.sizes import MOST_TIER_BYTES, format_size
from kvcairn_node.config import Config, StartError
from kvcairn_node.index.allocation.disk_space import TURN_BYTES
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN, Runs, spans
from kvcairn_node.index.allocation.ranges import Ranges, total
from kvcairn_node.index.records import EntryRecord, resumable
from kvcairn_node.tiers.disk import members, packing
from kvcairn_node.tiers.disk.crew import Crew
from kvcairn_node.tiers.disk.volume import Volume

IN_FLIGHT = 8  # Reads for each disk, and as many writes.
# A disk that takes longer than this over a read or a write, beyond the time for its bytes, counts as hanging.
STALL_SECONDS = 2.0


class Disk:
    """The disk tier, in one directory or several. Each has `size` bytes."""

    def __init__(self, directory: Path, size: int, more: Sequence[Path] = ()) -> None:
        self.volumes = [Volume(each, size, number) for number, each in enumerate([directory, *more])]
        self._slots_each, self._extents_each = self.volumes[0].slots, self.volumes[0].extents
        self.slots, self.extents = (len(self.volumes) * n for n in (self._slots_each, self._extents_each))
        self.name = ", ".join(str(volume.directory) for volume in self.volumes)
        self.bytes_read = 0
        self.crew = Crew(IN_FLIGHT * len(self.volumes))  # For the thread that writes.
        self._size = size

    def open(self, may_shrink: bool = False) -> Self:
        """Lock and size the files, and read the entries in them into `recovered`. Raises StartError."""
        if len({volume.directory.resolve() for volume in self.volumes}) < len(self.volumes):
            raise StartError(f"--disk and --extra-disk name one directory twice: {self.name}")
        if self._size * len(self.volumes) > MOST_TIER_BYTES:
            raise StartError(f"a node's disks can hold at most {format_size(MOST_TIER_BYTES)} together")
        try:
            for volume in self.volumes:
                with volume.starting():
                    volume.open()
            self.recovered = self._recover(may_shrink)
        except BaseException:
            self.close()
            raise
        self.damaged_headers = sum(volume.damaged_headers for volume in self.volumes)
        self._sequence = self.recovered[-1].sequence if self.recovered else 0
        return self

    def _recover(self, may_shrink: bool) -> list[EntryRecord]:
        home = members.find_home(self.volumes, may_shrink)
        strangers, own = members.strangers(self.volumes, home), {}
        for volume in self.volumes:
            with volume.starting():
                intact = volume.read_entries(may_shrink)
            own[volume] = [] if volume in strangers else intact
        records = resumable(sorted(chain(*own.values()), key=attrgetter("sequence")), home.metadata.spaces)
        if len(records) < sum(map(len, own.values())):
            kept = set(map(id, records))
            own = {volume: [record for record in own[volume] if id(record) in kept] for volume in own}
        for volume in self.volumes:  # Before any of them is changed.
            volume.refuse_to_lose(own[volume])
        for volume in self.volumes:
            with volume.starting():
                volume.resize()
        for volume in self.volumes:  # Only now, or a disk that is not mounted would cost the others' entries.
            with volume.starting():
                volume.keep_only(own[volume])
                if volume in strangers:
                    volume.sync_table()
        with home.starting():
            members.enrol(self.volumes, home, strangers)
        self.metadata = home.metadata
        roots = {record.scope + record.parent_version for record in records if record.is_first}
        self.metadata.compact(roots, lambda: self.metadata.rules)
        return records

    def open_to_read(self) -> int:
        """The first data file, for an engine that reads its own slices. It is closed with the disk."""
        return self.volumes[0].open_to_read()

    def volume_at(self, offset: int) -> Volume:
        return self.volumes[offset // EXTENT_BYTES // self._extents_each]

    def _volume_of(self, slot: int) -> Volume:
        return self.volumes[slot // self._slots_each]

    def read(self, pieces: Ranges, target: list[memoryview]) -> None:
        """Read pieces of one disk, those that are neighbours in one call."""
        if pieces:
            self.volume_at(pieces[0][0]).read(pieces, target)
            self.bytes_read += total(pieces)

    def read_entry(self, runs: Runs, packed_size: int, target: memoryview) -> None:
        """Raises OSError or DamagedBlock."""
        stored = memoryview(bytearray(packed_size)) if packed_size else target
        self.read(list(spans(runs, len(stored))), [stored])
        if packed_size:
            packing.unpack(stored, [target])

    def write(self, records: list[EntryRecord], sources: list[list[memoryview]]) -> None:
        """Write the entries' bytes side by side, and then their headers in order.

        One thread at a time may write and erase.
        """
        turns: list[tuple[Volume, Ranges, list[memoryview]]] = []
        in_turn = 0
        for record, source in zip(records, sources, strict=True):
            volume, size = self._volume_of(record.slot), sum(map(len, source))
            if not turns or turns[-1][0] is not volume or in_turn >= TURN_BYTES:
                turns.append((volume, [], []))
                in_turn = 0
            turns[-1][1].extend(spans(record.runs, size))
            turns[-1][2].extend(source)
            in_turn += size
            self._sequence += 1
            record.sequence = self._sequence
        self.crew.run([partial(Volume.write, *turn) for turn in turns])
        for volume, neighbours in groupby(records, lambda record: self._volume_of(record.slot)):
            volume.put_headers(neighbours)

    def erase(self, slots: Iterable[int]) -> None:
        for volume, own in groupby(sorted(slots), self._volume_of):
            volume.erase(own)

    def scrub(self, runs: Runs) -> None:
        """Zero these runs, so that the files no longer have the bytes of entries that are gone."""
        for first, count in RUN.iter_unpack(runs):
            self.volume_at(first * EXTENT_BYTES).scrub(first, count)

    def close(self) -> None:
        self.crew.close()
        for volume in self.volumes:
            volume.close()


def open_disk(config: Config) -> Disk | None:
    """The node's disk tier, if it has one. Raises StartError."""
    if not config.disk:
        return None
    return Disk(config.disk, config.disk_bytes, config.extra_disks).open(config.shrink_disk)
