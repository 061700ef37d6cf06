"""Finding things in a folder laid out as s-Aff-Wild2. Nothing here writes to it."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twoaspect_jax.data.annotations import ANNOTATION_FILES, Rows, image_key, read_rows
from twoaspect_jax.data.images import read_face
from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.files import PathLike

log = logging.getLogger(__name__)

IMAGE_FOLDER = "cropped_aligned"
LAYOUT = (
    f"{ANNOTATION_FILES['training'][0]}, {ANNOTATION_FILES['validation'][0]} and {IMAGE_FOLDER}/"
)


def annotation_file(root: Path, split: str) -> Path:
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; name the one that holds {LAYOUT}.")
    for name in ANNOTATION_FILES[split]:
        if (root / name).is_file():
            return root / name
    raise UserError(f"{root} has no {ANNOTATION_FILES[split][0]}; a data folder holds {LAYOUT}.")


def image_folders(root: Path) -> list[Path]:
    """Every cropped_aligned* in root or one level down: some downloads come in parts."""
    found = [*sorted(root.glob(f"{IMAGE_FOLDER}*")), *sorted(root.glob(f"*/{IMAGE_FOLDER}*"))]
    return [folder for folder in found if folder.is_dir()]


def locate_images(rows: Rows, folders: Sequence[Path]) -> np.ndarray:
    """Each row's file as a string, or "" where no folder has it. The first folder wins."""
    paths = np.full(len(rows), "", object)
    rows_of: dict[str, list[int]] = {}
    for row, video in enumerate(rows.videos):
        rows_of.setdefault(video, []).append(row)
    for video, members in rows_of.items():
        files: dict[str, str] = {}
        for folder in reversed(folders):
            if (folder / video).is_dir():
                with os.scandir(folder / video) as entries:
                    files.update({f"{video}/{entry.name}": entry.path for entry in entries})
        by_key = {image_key(image): files[image] for image in sorted(files)}
        for row in members:
            paths[row] = files.get(rows.images[row]) or by_key.get(rows.keys[row], "")
    return paths


def missing_images(rows: Rows, paths: np.ndarray) -> list[str]:
    return [f"{rows.place(i)}: {rows.images[i]} is missing." for i in np.flatnonzero(paths == "")]


def videos_in_both(training: Rows, validation: Rows) -> list[str]:
    """A message for each: a score on a video that was trained on would flatter the model."""
    shared = sorted(set(training.videos) & set(validation.videos))
    return [f"Video {video} is in both splits; keep it in one." for video in shared]


@dataclass(frozen=True)
class Split:
    """Rows, and the image file of each."""

    rows: Rows
    paths: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Split":
        return Split(self.rows[chosen], self.paths[chosen])

    def faces(self, chosen: np.ndarray) -> np.ndarray:
        """uint8 [len(chosen), 112, 112, 3]."""
        return np.stack([read_face(Path(path)) for path in self.paths[chosen]])


def open_split(
    root: Path, split: str, more_folders: Sequence[PathLike] = (), skip_missing: bool = False
) -> Split:
    rows = read_rows(annotation_file(root, split))
    folders = [*map(Path, more_folders), *image_folders(root)]
    paths = locate_images(rows, folders)
    if missing := missing_images(rows, paths):
        if not skip_missing or len(missing) == len(rows):
            searched = ", ".join(map(str, folders or [root / IMAGE_FOLDER]))
            raise UserError(
                f"{abridge(missing)}\nPut the images under {searched}, or leave out their rows: "
                "--config.data.skip_missing_images in training, --skip-missing-images elsewhere."
            )
        log.warning("%s: left out %s rows without an image.", rows.path, f"{len(missing):,}")
    return Split(rows, paths)[paths != ""]
