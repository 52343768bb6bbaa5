"""Keeping what the eviction policy has learnt in a file beside the disk tier's data."""

import logging
import os
import threading
from pathlib import Path

from kvcairn_kernels import crc32c
from kvcairn_node.storage.storage import Storage

log = logging.getLogger("kvcairn.node")

FILE_NAME = "kvcairn-v1.learnt"
SAVE_SECONDS = 60.0
_MOST_BYTES = 1 << 20
_CLOSE_SECONDS = 1.0


class LearntFile:
    """The file: a checksum, and the policy's evidence. Without it a node only has to learn anew."""

    def __init__(self, storage: Storage, folder: Path) -> None:
        self._storage, self._path = storage, folder / FILE_NAME
        self._lock = threading.Lock()
        self._saved: bytes | None = None  # Until it has been read, the file is not replaced.

    def load(self) -> None:
        try:
            with self._path.open("rb") as file:
                checksum, body = file.read(4), file.read(_MOST_BYTES)
        except OSError:
            checksum = body = b""
        if checksum and checksum != crc32c(body).to_bytes(4, "little"):
            log.warning("%s is damaged, so eviction learns anew", self._path)
            body = b""
        with self._storage.locked() as index:
            index.policy.inherit(body)
            self._saved = index.policy.learnt()

    def save(self) -> None:
        with self._lock:
            with self._storage.locked() as index:
                body = index.policy.learnt()
            if self._saved in (None, body):
                return
            fresh = self._path.with_name(f"{FILE_NAME}.new")
            try:
                with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    file.write(crc32c(body).to_bytes(4, "little") + body)
                fresh.replace(self._path)
                self._saved = body
            except OSError as error:  # The disk tier reports a disk that fails.
                log.debug("cannot write %s: %s", self._path, error.strerror)

    def close(self) -> None:
        """Save once more. A disk that hangs must not keep the node from stopping."""
        saving = threading.Thread(target=self.save, name="learnt", daemon=True)
        saving.start()
        saving.join(_CLOSE_SECONDS)
