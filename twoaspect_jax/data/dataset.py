"""A split's images, checked once and packed by tensorflow-datasets for fast random access."""

import contextlib
import hashlib
import io
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from twoaspect_jax.data.annotations import Rows
from twoaspect_jax.data.decoded import DecodedFaces
from twoaspect_jax.data.folder import Split
from twoaspect_jax.data.images import as_face, decode, encode_png, read_image
from twoaspect_jax.data.timeline import Timeline
from twoaspect_jax.errors import UserError, abridge, one_line
from twoaspect_jax.files import cache_folder, plain_path
from twoaspect_jax.labels import FACE_SIZE
from twoaspect_jax.prefetch import prefetch
from twoaspect_jax.progress import progress_bar

try:
    # The package's own __init__ would swallow a failed import, and leave an empty module.
    import tensorflow_datasets.public_api as tfds
except Exception as error:
    raise UserError(
        f"tensorflow-datasets does not import: {type(error).__name__}: {one_line(error)}\n"
        "Install twoaspect-jax again with pip, which brings versions that work together."
    ) from error

# Windows has no array-record. Parquet files are read whole, so there the faces lie in memory.
FILE_FORMAT = "array_record" if find_spec("array_record") else "parquet"
# Parsing a record costs about as much as decoding a face, so neighbours in time share one.
FACES_PER_RECORD = 16
RECORDS_PER_SHARD = 256  # the writer holds one shard in memory
UNUSED_SECONDS = 7 * 24 * 3600  # after which another version of the same folder's data is deleted
MARK_SECONDS = 3600  # how often a reader marks its version as used


class AlignedFaces(tfds.core.ShardBasedBuilder):
    """Encoded face crops in time order. Labels stay in the annotation files."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, split: Split, data_dir: Path):
        self._split = split
        self._problems: list[str] = []
        super().__init__(data_dir=data_dir, file_format=FILE_FORMAT)

    def _info(self) -> Any:
        faces = tfds.features.Tensor(shape=(None,), dtype=np.str_)
        features = tfds.features.FeaturesDict({"faces": faces})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        count = len(self._split.rows)
        firsts = range(0, count, FACES_PER_RECORD)
        shards = [
            firsts[i : i + RECORDS_PER_SHARD] for i in range(0, len(firsts), RECORDS_PER_SHARD)
        ]
        self._bar = progress_bar(f"Preparing {self._split.rows.path.name}", "images", total=count)
        return {"faces": [partial(self._records, shard, shard is shards[-1]) for shard in shards]}

    def _records(self, firsts: range, last_shard: bool) -> Iterator[tuple[int, dict[str, Any]]]:
        for first, faces in zip(firsts, prefetch(self._pack, firsts, threads=4), strict=True):
            self._bar.update(len(faces))
            yield first, {"faces": np.array(faces, object)}
        if last_shard:
            self._bar.close()
            if self._problems:
                raise UserError(abridge(sorted(self._problems)))

    def _pack(self, first: int) -> list[bytes]:
        faces = []
        for row, path in enumerate(self._split.paths[first : first + FACES_PER_RECORD], first):
            try:
                pixels, data = read_image(Path(path))
            except UserError as error:
                self._problems.append(f"{self._split.rows.place(row)}: {error}")
                faces.append(b"")
                continue
            if (face := as_face(pixels)) is not pixels or data is None:
                data = encode_png(face)
            faces.append(data)
        return faces


class _Source(threading.local):
    """One reader for each thread: they are not safe to share."""

    def __init__(self, open_records: Callable[[], Any], folder: Path):
        self._records = open_records()
        self._folder, self._marked = folder, time.time()

    def pack(self, record: int) -> np.ndarray:
        if time.time() - self._marked > MARK_SECONDS:
            os.utime(self._folder)
            self._marked = time.time()
        return self._records[record]["faces"]


@dataclass(frozen=True)
class PreparedSplit:
    """Rows, and where each one's face lies in the prepared data set."""

    rows: Rows
    index: np.ndarray
    source: _Source
    version: str  # changes with any image of the annotation file
    decoded: DecodedFaces | None = None

    def keeping_decoded(self, most: int) -> "PreparedSplit":
        """The same split, which decodes up to this many of its faces only once."""
        capacity = min(most, len(np.unique(self.index)))
        if capacity <= 0:
            return self
        return replace(self, decoded=DecodedFaces(self.index.max() + 1, capacity))

    def __getitem__(self, chosen: np.ndarray) -> "PreparedSplit":
        return replace(self, rows=self.rows[chosen], index=self.index[chosen])

    def faces(self, chosen: np.ndarray) -> np.ndarray:
        """uint8 [len(chosen), 112, 112, 3]."""
        return self.images(self.index[chosen])

    def images(self, indices: np.ndarray) -> np.ndarray:
        """The faces at these places in the prepared data set."""
        return self.decoded.read(indices, self._decode) if self.decoded else self._decode(indices)

    def _decode(self, indices: np.ndarray) -> np.ndarray:
        faces = np.empty((len(indices), FACE_SIZE, FACE_SIZE, 3), np.uint8)
        for face, data in zip(faces, self.encoded(indices), strict=True):
            face[...] = decode(data)
        return faces

    def encoded(self, indices: np.ndarray) -> list[bytes]:
        places = [divmod(index, FACES_PER_RECORD) for index in indices.tolist()]
        packs = {record: self.source.pack(record) for record in {record for record, _ in places}}
        return [packs[record][place] for record, place in places]


def prepare(split: Split) -> PreparedSplit:
    """Packs the images on first use, and again when any is added, removed or changed."""
    timeline = Timeline.of(split.rows)
    distinct = split[timeline.source]
    create = partial(AlignedFaces, distinct)
    builder, folder = cached_builder(create, split.rows.path, fingerprint(distinct))
    version = f"{folder.parent.name}-{folder.name}"
    open_records: Callable[[], Any] = partial(builder.as_data_source, split="faces")
    if FILE_FORMAT == "parquet":  # which threads can share
        open_records = cache(open_records)
    return PreparedSplit(split.rows, timeline.index, _Source(open_records, folder), version)


def cached_builder(create: Callable[[Path], Any], source: Path, version: str) -> tuple[Any, Path]:
    """Builds this version of an annotation file's data, unless the cache has it in a folder."""
    source_name = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
    home = plain_path(cache_folder("data")) / source_name
    folder = home / version
    home.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):  # of hosts with the same files, one does the work
        builder = create(folder)
        if not builder.is_prepared():
            shutil.rmtree(folder, ignore_errors=True)  # what an attempt that was cut off left
            _build(builder)
        os.utime(folder)
    _delete_unused(home)
    return builder, folder


def _delete_unused(home: Path) -> None:
    """Another version may be in use: by another run, or by a host with its own copy of DATA."""
    for version in home.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another host was quicker
            if version.is_dir() and time.time() - version.stat().st_mtime > UNUSED_SECONDS:
                shutil.rmtree(version, ignore_errors=True)


def _build(builder: Any) -> None:
    # tensorflow-datasets narrates on standard output, which is for results.
    tfds.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()):
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )


def fingerprint(split: Split) -> str:
    """Changes when an image is added, removed or changed."""
    digest = hashlib.sha256()
    for key, path in zip(split.rows.keys, split.paths, strict=True):
        status = Path(path).stat()
        digest.update(f"{key} {status.st_size} {status.st_mtime_ns}\n".encode())
    return digest.hexdigest()[:16]
