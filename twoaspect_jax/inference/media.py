"""Videos, photos and folders as sequences of upright RGB pictures."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from typing import Any

import av
import numpy as np

from twoaspect_jax.data.images import IMAGE_SUFFIXES, MAX_PIXELS, check_size, read_image
from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import FRAME_RATE

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".ogv", ".ts", ".webm", ".wmv"}
)
STATES_ITS_LENGTH = ("mov", "matroska", "avi")  # other containers' lengths are guesses
LENGTH_SLACK = 0.5  # seconds


@dataclass(frozen=True)
class Picture:
    source: str
    index: int
    time: float | None  # seconds; None for an image file
    pixels: np.ndarray

    @property
    def clock(self) -> float:
        """Time in frames at the data set's rate, which is how smoothing counts it."""
        return self.index if self.time is None else self.time * FRAME_RATE


@dataclass(frozen=True)
class Clip:
    """Pictures that are smoothed together: a video, a folder of crops, or a lone photo."""

    files: tuple[Path, ...]
    numbers: tuple[int, ...] = ()  # the frame number of each crop in a folder

    @property
    def is_video(self) -> bool:
        return self.files[0].suffix.lower() in VIDEO_SUFFIXES

    @property
    def is_photo(self) -> bool:
        return not self.numbers and not self.is_video

    def pictures(self, problems: list[str]) -> Iterator[Picture]:
        """A file that is damaged adds to `problems`, and what could be read is still given."""
        for number, file in zip(self.numbers or (0,), self.files, strict=True):
            try:
                if self.is_video:
                    yield from read_video(file)
                else:
                    yield Picture(str(file), number, None, read_image(file)[0])
            except UserError as error:
                problems.append(str(error))


def find_clips(source: Path, aligned: bool) -> list[Clip]:
    """A folder is searched through. With `aligned`, each folder's images are one sequence."""
    known = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if not source.is_dir():
        if source.suffix.lower() not in known:
            raise UserError(f"{source} is not a video or photo; use {' '.join(sorted(known))}.")
        return [Clip((source,))]
    files = [
        file
        for file in source.rglob("*")
        if file.suffix.lower() in known and file.is_file() and not file.name.startswith(".")
    ]
    if not files:
        raise UserError(f"{source} holds no video or photo.")
    files.sort(key=lambda file: (_natural(str(file.parent)), str(file.parent), _natural(file.name)))
    crops = [file for file in files if aligned and file.suffix.lower() in IMAGE_SUFFIXES]
    sequences = [_sequence(tuple(group)) for _, group in groupby(crops, lambda file: file.parent)]
    in_sequence = set(crops)
    return sequences + [Clip((file,)) for file in files if file not in in_sequence]


def _natural(name: str) -> list[Any]:
    """Sorts frame 10 after frame 9."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _sequence(files: tuple[Path, ...]) -> Clip:
    """Frames take the last number in their names if those rise, and are counted if not."""
    numbers = [int(found[-1]) for file in files if (found := re.findall(r"[0-9]+", file.stem))]
    rising = len(numbers) == len(files) and numbers == sorted(set(numbers))
    return Clip(files, tuple(numbers if rising else range(len(files))))


def _open(path: Path) -> Any:
    # A playlist in disguise must not reach the network, nor a huge frame be decoded while probing.
    options = {"protocol_whitelist": "file", "max_pixels": str(MAX_PIXELS)}
    return av.open(str(path.resolve()), options=options)


def read_video(path: Path) -> Iterator[Picture]:
    count = 0
    try:
        with _open(path) as container:
            if not container.streams.video:
                raise UserError(f"{path} has no video track.")
            stream = container.streams.video[0]
            check_size(path, stream.codec_context.width, stream.codec_context.height)
            start = (container.start_time or 0) / av.time_base
            stretch = stream.sample_aspect_ratio or Fraction(1)  # some cameras' pixels are oblong
            for frame in _decode(container, stream):
                check_size(path, round(frame.width * stretch), frame.height)
                pixels = frame.to_ndarray(width=round(frame.width * stretch), format="rgb24")
                upright = np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
                time = (
                    count / (stream.guessed_rate or FRAME_RATE) if frame.pts is None else frame.time
                )
                yield Picture(str(path), count, max(float(time) - start, 0), upright)
                count += 1
    except (av.FFmpegError, EOFError) as error:
        where = f"after {count} frames" if count else "and has no readable frame"
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} is damaged or cut short {where}: {cause}.") from None
    if not count:
        raise UserError(f"{path} has no readable frame.")


def _decode(container: Any, stream: Any) -> Iterator[Any]:
    """FFmpeg ends a truncated file quietly, and paints over damage; both are errors here."""
    end, damaged = 0.0, False
    for packet in container.demux():
        if packet.pts is not None or packet.dts is not None:
            stamp = packet.dts if packet.pts is None else packet.pts
            end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            for frame in packet.decode():
                damaged |= frame.is_corrupt
                yield frame
            damaged |= packet.is_corrupt
    if damaged:
        raise EOFError("some frames could be only partly decoded")
    length = (container.duration or 0) / av.time_base
    if container.format.name.startswith(STATES_ITS_LENGTH) and end < length - LENGTH_SLACK:
        raise EOFError(f"it ends at {end:.1f} s of {length:.1f}")


def count_frames(clip: Clip) -> int | None:
    """For a progress bar; None where a video does not say."""
    if not clip.is_video:
        return len(clip.files)
    try:
        with _open(clip.files[0]) as container:
            return container.streams.video[0].frames or None
    except (av.FFmpegError, IndexError):
        return None
