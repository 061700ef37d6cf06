"""Videos, photos and folders as sequences of upright RGB pictures."""

import logging
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

from twoaspect_jax.data import images
from twoaspect_jax.data.images import IMAGE_SUFFIXES
from twoaspect_jax.errors import UserError, some_of
from twoaspect_jax.inference import video
from twoaspect_jax.labels import FRAME_RATE
from twoaspect_jax.outputs import DRAWINGS

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = {
    *(".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".gif", ".h264"),
    *(".h265", ".hevc", ".m2t", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mod"),
    *(".mov", ".mp4", ".mpe", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".ogv", ".qt"),
    *(".rm", ".rmvb", ".tod", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
}
KNOWN_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES


@dataclass(frozen=True)
class Picture:
    source: str
    index: int
    time: float | None  # seconds; None for a still image
    pixels: np.ndarray

    @property
    def clock(self) -> float:
        """Time in frames at the data set's rate, which is how smoothing counts it."""
        return clock_of(self.index, self.time)


def clock_of(index: int, time: float | None) -> float:
    return index if time is None else time * FRAME_RATE


@dataclass(frozen=True)
class Clip:
    """Pictures that are smoothed together, or a lone photo."""

    kind: Literal["video", "animation", "crops", "photo"]
    files: tuple[Path, ...]
    numbers: tuple[int, ...] = (0,)  # each file's first frame

    @classmethod
    def of(cls, file: Path) -> "Clip":
        if file.suffix.lower() in VIDEO_SUFFIXES:
            return cls("video", (file,))
        return cls("animation" if images.is_animation(file) else "photo", (file,))

    @property
    def is_still(self) -> bool:
        return self.kind in ("photo", "crops") and len(self.files) == 1

    def pictures(
        self, problems: list[str], wanted: Callable[[float], bool] = lambda clock: True
    ) -> Iterator[Picture]:
        """A file that fails adds to `problems`, and what could be read is still given."""
        for number, file in zip(self.numbers, self.files, strict=True):
            try:
                for index, (time, pixels) in enumerate(self._read(file), number):
                    if wanted(clock_of(index, time)):
                        yield Picture(str(file), index, time, pixels())
            except UserError as error:
                problems.append(str(error))
            except (MemoryError, cv2.error) as error:
                if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
                    raise
                problems.append(f"{file} is too large for this machine's memory; shrink it first.")

    def count_frames(self) -> int | None:
        """For a progress bar; None where the file does not say."""
        if self.kind == "video":
            return video.count_frames(self.files[0])
        return None if self.kind == "animation" else len(self.files)

    def _read(self, file: Path) -> Iterator[tuple[float | None, Callable[[], np.ndarray]]]:
        if self.kind == "video":
            yield from video.decode_frames(file)
        elif self.kind == "animation":
            yield from ((time, pixels.view) for time, pixels in images.read_animation(file))
        else:
            yield None, lambda: images.read_image(file)[0]


def find_clips(source: Path, aligned: bool) -> list[Clip]:
    """A folder is searched through. With `aligned`, each folder's photos are one sequence."""
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if not source.is_dir():
        if source.suffix.lower() not in KNOWN_SUFFIXES:
            known = " ".join(sorted(KNOWN_SUFFIXES))
            raise UserError(f"{source} is not a video or photo; use {known}.")
        return [Clip.of(source)]
    clips = [Clip.of(file) for file in _search(source)]
    if not clips:
        raise UserError(f"{source} holds no video or photo.")
    if not aligned:
        return clips
    crops = [clip.files[0] for clip in clips if clip.kind == "photo"]
    sequences = [_sequence(tuple(group)) for _, group in groupby(crops, lambda file: file.parent)]
    return sequences + [clip for clip in clips if clip.kind != "photo"]


def _search(root: Path) -> list[Path]:
    """Its videos and photos, through links too. Whatever else it holds is named in the log."""
    files: list[Path] = []
    left_out: dict[str, list[Path]] = defaultdict(list)
    folders, seen = deque([root]), set[Path]()
    while folders:
        folder = folders.popleft()
        if folder.resolve() in seen:
            left_out["a link to a folder that is already read"].append(folder)
            continue
        seen.add(folder.resolve())
        try:
            entries = sorted(folder.iterdir())
        except OSError as error:
            left_out[str(error.strerror).lower()].append(folder)
            continue
        for entry in entries:
            if entry.name.startswith("."):
                left_out["hidden"].append(entry)
            elif entry.is_dir() and entry.is_symlink():
                folders.append(entry)  # last, so that a folder reached both ways keeps its own name
            elif entry.is_dir():
                folders.appendleft(entry)
            elif entry.suffix.lower() not in KNOWN_SUFFIXES:
                ending = entry.suffix.lower() or "no ending"
                left_out[f"{ending}: not a video or photo"].append(entry)
            elif entry.is_file() and _is_drawing(entry):
                left_out["an overlay or a plot of an earlier run"].append(entry)
            elif entry.is_file():
                files.append(entry)
            else:
                left_out["a broken link, or not a file"].append(entry)
    for reason, paths in left_out.items():
        log.warning("Left out (%s): %s", reason, some_of(paths))
    return sorted(files, key=lambda f: (_natural(str(f.parent)), str(f.parent), _natural(f.name)))


def _is_drawing(file: Path) -> bool:
    with suppress(OSError):  # which is told when the file is read
        kinds = (kind for ending, kind in DRAWINGS.items() if ending in file.stem)
        return any(kind.recognises(file) for kind in kinds)
    return False


def _natural(name: str) -> list[Any]:
    """Sorts frame 10 after frame 9."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _sequence(files: tuple[Path, ...]) -> Clip:
    """Frames take the last number in their names if those rise, and are counted if not."""
    numbers = [int(found[-1]) for file in files if (found := re.findall(r"[0-9]+", file.stem))]
    rising = len(numbers) == len(files) and numbers == sorted(set(numbers))
    return Clip("crops", files, tuple(numbers if rising else range(len(files))))
