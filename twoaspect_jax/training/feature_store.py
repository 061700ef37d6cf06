"""A frozen backbone's feature maps, computed once. Results do not depend on which are stored."""

import hashlib
import logging
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from twoaspect_jax.data.dataset import PreparedSplit
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.prefetch import prefetch
from twoaspect_jax.progress import progress_bar
from twoaspect_jax.training import map_files
from twoaspect_jax.training.map_files import MapFile

log = logging.getLogger(__name__)

BLOCK = 64  # maps that are computed and written at a time, unless the devices take more


class FeatureStore:
    """The maps of any split's faces. A map's id is twice its image's index, plus 1 if mirrored."""

    def __init__(self, predictor: Predictor, show_progress: bool = True):
        self._predictor, self._show_progress = predictor, show_progress
        program, weights = predictor.trace_backbone()
        self.shape, self.dtype = program.out_info.shape[1:], program.out_info.dtype

        # The program's text has the preprocessing, the precision and the backbone's code.
        digest = hashlib.sha256((jax.local_devices()[0].device_kind + program.as_text()).encode())
        for array in weights:
            digest.update(np.asarray(array).tobytes())
        self._key = digest.hexdigest()[:16]
        self._files: dict[str, MapFile] = {}
        self.holds_all = False  # that `fill` was asked for

    def fill(self, needs: Sequence[tuple[PreparedSplit, np.ndarray]], budget: float) -> None:
        """Stores the maps of each split's ids, in this order, as far as `budget` bytes go."""
        with map_files.writing():
            files = [self._file(split) for split, _ in needs]
            for file in files:
                file.open()
            left_out = 0
            for (split, ids), file in zip(needs, files, strict=True):
                missing = np.unique(ids[~file.has(ids)])
                wanted, keep = len(missing) * file.map_bytes, {file.path for file in files}
                fitting = map_files.make_room(wanted, budget, keep) // file.map_bytes
                self._store(split, missing[:fitting])
                left_out += len(missing) - fitting
        self.holds_all = not left_out
        if left_out and budget:
            log.warning(
                "%s feature maps (%.1f GB) fit neither train.store_gb nor half of the free disk "
                "space in %s, and are computed at each use.",
                f"{left_out:,}",
                left_out * files[0].map_bytes / 1e9,
                files[0].path.parent,
            )

    def maps(self, split: PreparedSplit, ids: np.ndarray) -> np.ndarray:
        """Of ids in an array of any shape."""
        file = self._file(split)
        stored = file.has(ids)
        if stored.all():
            return file.read(ids)
        maps = np.empty((*ids.shape, *self.shape), self.dtype)
        maps[stored], maps[~stored] = file.read(ids[stored]), self._compute(split, ids[~stored])
        return maps

    def _file(self, split: PreparedSplit) -> MapFile:
        if split.version not in self._files:
            name = f"{self._key}-{split.version}"
            self._files[split.version] = MapFile(name, self.shape, self.dtype)
        return self._files[split.version]

    def _store(self, split: PreparedSplit, ids: np.ndarray) -> None:
        if not len(ids):
            return
        file, size = self._file(split), max(BLOCK, self._predictor.batch_size)
        blocks = np.split(ids, range(size, len(ids), size))
        computed = prefetch(partial(self._compute, split), blocks, threads=2)
        title = f"Storing features of {split.rows.path.name}"
        with progress_bar(title, "maps", total=len(ids), disable=not self._show_progress) as bar:
            for block, maps in zip(blocks, computed, strict=True):
                file.append(block, maps)
                bar.update(len(block))
        file.open()

    def _compute(self, split: PreparedSplit, ids: np.ndarray) -> np.ndarray:
        faces, mirrored = split.images(ids // 2), ids % 2 == 1
        faces[mirrored] = faces[mirrored, :, ::-1]
        return self._predictor.feature_maps(faces)


def map_ids(split: PreparedSplit, rows: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    return 2 * split.index[rows] + mirrored
