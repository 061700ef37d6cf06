"""Feature maps on disk, in the cache. A file only ever grows, so a kill loses one block at most."""

import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from twoaspect_jax.files import cache_folder

log = logging.getLogger(__name__)

ID = np.dtype("<i8")


class MapFile:
    """NAME.maps has arrays of one shape, end to end. NAME.ids has a number for each whole one."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype):
        self.path = cache_folder("features") / f"{name}.maps"
        self._ids_path = self.path.with_suffix(".ids")
        self._shape, self._dtype = shape, dtype
        self.map_bytes = int(np.prod(shape)) * dtype.itemsize
        self._ids, self._slots = np.empty(0, ID), np.empty(0, int)  # by id
        self._maps = np.empty((0, *shape), dtype)

    def open(self) -> None:
        """Cuts off what a kill has left, and maps the rest into memory. Hold `writing` for it."""
        for path in (self.path, self._ids_path):
            path.touch()  # which also marks it as used
        sizes = {self.path: self.map_bytes, self._ids_path: ID.itemsize}
        count = min(path.stat().st_size // size for path, size in sizes.items())
        for path, size in sizes.items():
            if path.stat().st_size > count * size:
                os.truncate(path, count * size)
        self._ids, self._slots = np.unique(np.fromfile(self._ids_path, ID), return_index=True)
        if count:
            self._maps = np.memmap(self.path, self._dtype, "r", shape=(count, *self._shape))

    def append(self, ids: np.ndarray, maps: np.ndarray) -> None:
        """They can be read after the next `open`."""
        for path, array in ((self.path, maps), (self._ids_path, ids.astype(ID))):
            with path.open("ab") as file:
                file.write(array.reshape(-1).view(np.uint8).data)
                file.flush()
                os.fsync(file.fileno())  # no id reaches the disk before its map

    def has(self, ids: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self._ids, ids)
        return np.searchsorted(self._ids, ids, side="right") > places

    def read(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._maps.take(self._slots[np.searchsorted(self._ids, ids)], axis=0))


@contextmanager
def writing() -> Iterator[None]:
    """One run at a time changes the files, so that together they keep to a budget."""
    lock = FileLock(cache_folder("features") / ".lock")
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another run, which is storing features.")
        held = lock.acquire()
    with held:
        yield


def make_room(wanted: int, budget: float, keep: Collection[Path]) -> int:
    """Deletes the files that were used longest ago, as needed. Gives the bytes that may be added.

    All files together stay within the budget, and within half of the disk's room for them.
    """
    folder = cache_folder("features")
    files = sorted(folder.glob("*.maps"), key=lambda file: file.stat().st_mtime)
    sizes = {file: file.stat().st_size for file in files}
    used = sum(sizes.values())
    budget = min(budget, (used + shutil.disk_usage(folder).free) / 2)
    wanted = min(wanted, int(budget) - sum(sizes.get(file, 0) for file in keep))
    for file in files:
        if wanted > 0 and used + wanted > budget and file not in keep:
            # A run that still reads it keeps its mapping; on Windows, it keeps the file.
            with suppress(PermissionError):
                file.unlink()
                file.with_suffix(".ids").unlink(missing_ok=True)
                used -= sizes[file]
    return max(0, min(wanted, int(budget) - used))
