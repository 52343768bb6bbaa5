"""The state machine of a page or checkpoint."""

import enum


class EntryState(enum.IntEnum):
    """Where an entry's bytes are, and whether they are moving."""

    FREE = 0  # The id is unused.
    ROOT = 1  # A space; it has no bytes.
    HOST = 2
    QUEUED = 3  # In the host tier, waiting for the disk.
    SAVING = 4  # Being written to disk; readable meanwhile.
    BOTH = 5
    DISK = 6
    LOADING = 7  # Being read from disk; its readers wait.
    DELETING = 8  # Unfindable, but its bytes are still in use.
    DEVICE = 9  # Only in the device tier. In any other state, an entry may have a copy there too.
    FETCHING = 10  # Being copied from there; its readers wait.


FREE, ROOT, HOST, QUEUED, SAVING, BOTH, DISK, LOADING, DELETING, DEVICE, FETCHING = EntryState

NEXT: dict[int, set[EntryState]] = {
    FREE: {ROOT, HOST, DISK},
    ROOT: {DELETING},
    HOST: {QUEUED, DEVICE, DELETING},
    DEVICE: {FETCHING, DELETING},
    FETCHING: {HOST, DELETING},
    QUEUED: {SAVING, HOST, DELETING},
    SAVING: {BOTH, HOST, DELETING},
    BOTH: {HOST, DISK, DELETING},
    DISK: {LOADING, DELETING},
    LOADING: {BOTH, DISK, DELETING},
    DELETING: {FREE},
}

LIVE = set(EntryState) - {FREE, ROOT, DELETING}
NOT_IN_HOST = {DISK, DEVICE}
READABLE = {HOST, QUEUED, SAVING, BOTH}
ON_DISK = {BOTH, DISK, LOADING}
# An entry in one of these keeps its parent on disk.
BOUND_FOR_DISK = {QUEUED, SAVING} | ON_DISK
