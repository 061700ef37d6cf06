"""A data folder as an ordinary tensorflow-datasets data set, with one record for each row."""

import io
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from twoaspect_jax.data import dataset
from twoaspect_jax.data.annotations import ANNOTATION_FILES, MISSING
from twoaspect_jax.data.dataset import PreparedSplit, tfds
from twoaspect_jax.data.folder import open_split
from twoaspect_jax.data.images import decode, encode_png
from twoaspect_jax.data.splits import digest
from twoaspect_jax.data.timeline import time_order
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import PathLike
from twoaspect_jax.labels import FACE_SIZE

ROWS_PER_SHARD = 4096  # the writer holds one shard in memory


class LabelledFaces(tfds.core.ShardBasedBuilder):
    """Aligned faces with their labels, by video and frame."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, split: PreparedSplit, split_name: str, data_dir: Path):
        self._split, self._split_name = split[time_order(split.rows)], split_name
        super().__init__(data_dir=data_dir, file_format=dataset.FILE_FORMAT)

    def _info(self) -> Any:
        label_set = self._split.rows.label_set
        features = {
            "image": tfds.features.Image(shape=(FACE_SIZE, FACE_SIZE, 3)),
            "video": tfds.features.Text(),
            "frame": np.int64,
        }
        for label, task in label_set.label_tasks.items():
            if task == "expression":
                features[label] = tfds.features.ClassLabel(names=label_set.expressions)
            elif task == "va":
                features[label] = np.float32
        if aus := len(label_set.action_units):
            features["action_units"] = tfds.features.Tensor(shape=(aus,), dtype=np.int64)
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        rows = np.arange(len(self._split.rows))
        shards = np.split(rows, rows[ROWS_PER_SHARD::ROWS_PER_SHARD])
        return {self._split_name: [partial(self._records, shard) for shard in shards]}

    def _records(self, shard: np.ndarray) -> Iterator[tuple[int, dict[str, Any]]]:
        rows = self._split.rows
        va, expression, aus = (
            np.nan_to_num(rows.labels_of(task)[shard], nan=MISSING[task]) for task in MISSING
        )
        for place, data in enumerate(self._split.encoded(self._split.index[shard])):
            row = int(shard[place])
            record = {"image": _plain_image(data), "video": rows.videos[row]}
            record["frame"] = rows.frames[row]
            if va.size:
                record["valence"], record["arousal"] = va[place]
            if expression.size:
                record["expression"] = int(expression[place, 0])
            if aus.size:
                record["action_units"] = aus[place].astype(np.int64)
            yield row, record


def _plain_image(data: bytes) -> bytes:
    """Other readers apply no EXIF orientation and know fewer formats, so those get a PNG."""
    with Image.open(io.BytesIO(data)) as image:
        if image.format == "JPEG" and image.mode == "RGB" and not image.getexif():
            return data
    return encode_png(decode(data))


def dataset_builder(
    root: PathLike,
    split: str = "training",
    *,
    image_folders: Sequence[PathLike] = (),
    skip_missing_images: bool = False,
) -> Any:
    """A prepared tfds builder of one split. It is kept in the cache, and follows the files."""
    if split not in ANNOTATION_FILES:
        raise UserError(f"The split is {split!r}; use {' or '.join(ANNOTATION_FILES)}.")
    found = open_split(Path(root).expanduser(), split, image_folders, skip_missing_images)
    version = f"{dataset.fingerprint(found)}-{digest(found.rows)}"
    create = partial(LabelledFaces, dataset.prepare(found), split)
    builder, _ = dataset.cached_builder(create, found.rows.path, version)
    return builder
