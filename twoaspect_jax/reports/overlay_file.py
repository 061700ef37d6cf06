"""Writes a clip with its overlay, as a video or an image."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from PIL import Image

from twoaspect_jax.data.images import IMAGE_SUFFIXES
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import whole_or_absent
from twoaspect_jax.inference.media import Clip
from twoaspect_jax.inference.results import Frame
from twoaspect_jax.labels import FRAME_RATE
from twoaspect_jax.reports.overlay import draw_overlay

Painter = Callable[[Frame], None]

H264_SUFFIXES = frozenset({".mp4", ".mov", ".mkv"})
TICK = Fraction(1, 90_000)


def overlay_file(path: Path, clip: Clip) -> AbstractContextManager[Painter]:
    """Gives a function to call with each of the clip's frames, in order."""
    allowed = H264_SUFFIXES | IMAGE_SUFFIXES if clip.is_photo else H264_SUFFIXES
    if path.suffix.lower() not in allowed:
        raise UserError(f"The overlay {path} must end in one of {' '.join(sorted(allowed))}.")
    return (_video if path.suffix.lower() in H264_SUFFIXES else _image)(path, clip)


@contextmanager
def _image(path: Path, clip: Clip) -> Iterator[Painter]:
    def paint(frame: Frame) -> None:
        with whole_or_absent(path) as draft:
            pixels = draw_overlay(next(clip.pictures([])).pixels, frame.faces)
            Image.fromarray(pixels).save(draft, quality=95)

    yield paint


@contextmanager
def _video(path: Path, clip: Clip) -> Iterator[Painter]:
    # The clip is decoded a second time, so that no pixels are held while predictions catch up.
    pictures = clip.pictures([])
    container: Any = None
    last_stamp = -1

    def paint(frame: Frame) -> None:
        nonlocal container, last_stamp
        picture = next(pictures)
        drawn = av.VideoFrame.from_ndarray(draw_overlay(picture.pixels, frame.faces), "rgb24")
        if container is None:
            container = _open_video(path, drawn.width, drawn.height)
        last_stamp = max(round(picture.clock / FRAME_RATE / TICK), last_stamp + 1)
        drawn.pts, drawn.time_base = last_stamp, TICK
        container.mux(container.streams[0].encode(drawn))

    try:
        yield paint
    finally:
        if container:
            container.mux(container.streams[0].encode())
            container.close()


def _open_video(path: Path, width: int, height: int) -> Any:
    path.parent.mkdir(parents=True, exist_ok=True)
    container = av.open(str(path.resolve()), "w")
    stream: Any = container.add_stream(
        "libx264", round(FRAME_RATE), {"crf": "18", "preset": "veryfast"}
    )
    codec = stream.codec_context
    codec.width, codec.height = width + width % 2, height + height % 2  # as H.264 requires
    codec.pix_fmt, codec.time_base = "yuv420p", TICK
    return container
