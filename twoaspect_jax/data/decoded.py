"""Faces that stay decoded after their first use, since an accelerator outruns JPEG decoding.

They lie in a file without a name, which goes with the process. The system keeps it in memory while
there is room, and unlike an array, it cannot get a job killed at its memory limit.
"""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from twoaspect_jax.files import cache_folder
from twoaspect_jax.labels import FACE_SIZE

SHAPE = FACE_SIZE, FACE_SIZE, 3
FACE_BYTES = int(np.prod(SHAPE))


def faces_that_fit(budget: float, memory: int) -> int:
    """In `budget` bytes, half of the memory and half of the disk's free space."""
    free = shutil.disk_usage(cache_folder("data")).free
    return int(min(budget, memory / 2, free / 2)) // FACE_BYTES


class DecodedFaces:
    """Keeps the first `capacity` faces that it is asked for, out of `count`. For any thread."""

    def __init__(self, count: int, capacity: int):
        self._file = tempfile.TemporaryFile(buffering=0, dir=cache_folder("data"))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(capacity * FACE_BYTES)  # takes no space until it is written
        self._faces = np.memmap(self._file, np.uint8, "r", shape=(capacity, *SHAPE))
        self._file.seek(0)
        self._slots, self._free = np.full(count, -1), range(capacity)
        self._lock = threading.Lock()

    def read(self, indices: np.ndarray, decode: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        with self._lock:
            slots = self._slots[indices]
        new = slots < 0
        if not new.any():
            return np.asarray(self._faces.take(slots, axis=0))
        faces = np.empty((len(indices), *SHAPE), np.uint8)
        faces[~new], faces[new] = self._faces[slots[~new]], decode(indices[new])
        self._keep(indices, faces)
        return faces

    def _keep(self, indices: np.ndarray, faces: np.ndarray) -> None:
        with self._lock:
            distinct, places = np.unique(indices, return_index=True)
            places = places[self._slots[distinct] < 0][: len(self._free)]
            written = 0
            with suppress(OSError):  # a full disk, which would crash a write through the mapping
                written = self._file.write(faces[places].reshape(-1).data) // FACE_BYTES
            self._slots[indices[places[:written]]] = self._free[:written]
            self._free = self._free[written:] if written == len(places) else range(0)
