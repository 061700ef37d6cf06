"""Writes a clip with its overlay, as a video or an image."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import ExifTags, Image

from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.media import Clip
from twoaspect_jax.inference.results import Frame
from twoaspect_jax.inference.sampling import sampler
from twoaspect_jax.labels import FRAME_RATE, LabelSet
from twoaspect_jax.outputs import DRAWINGS, OVERLAY_MARK
from twoaspect_jax.reports.overlay import draw_overlay
from twoaspect_jax.reports.recording import Output, Painter
from twoaspect_jax.reports.soundtrack import Soundtrack
from twoaspect_jax.reports.style import expression_colours

H264_SUFFIXES = frozenset({".mp4", ".mov", ".mkv"})
STILL_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
TICK = Fraction(1, 90_000)
LAST_FRAME_SECONDS = 1  # at most; the sound of a run that stops must stop too


def overlay_output(path: Path, clip: Clip, label_set: LabelSet, fps: float | None) -> Output:
    allowed = H264_SUFFIXES | STILL_SUFFIXES if clip.is_still else H264_SUFFIXES
    if path.suffix.lower() not in allowed:
        raise UserError(f"The overlay {path} must end in one of {' '.join(sorted(allowed))}.")
    writer = partial(_video, fps) if path.suffix.lower() in H264_SUFFIXES else _image
    colours = expression_colours(label_set)
    return Output(path, DRAWINGS["-overlay"], partial(writer, clip, colours))


@contextmanager
def _image(clip: Clip, colours: dict[str, str], path: Path) -> Iterator[Painter]:
    def paint(frame: Frame) -> None:
        pixels = draw_overlay(next(clip.pictures([])).pixels, frame.faces, colours)
        exif = Image.Exif()
        exif[ExifTags.Base.ImageDescription] = OVERLAY_MARK
        Image.fromarray(pixels).save(path, quality=95, exif=exif)

    yield paint


@contextmanager
def _video(fps: float | None, clip: Clip, colours: dict[str, str], path: Path) -> Iterator[Painter]:
    # The clip is decoded a second time, so that no pixels are held while predictions catch up.
    pictures, last_stamp = clip.pictures([], sampler(fps)), -1
    converter = VideoReformatter()  # it keeps its tables from frame to frame
    sound: Soundtrack | None = None

    def paint(frame: Frame) -> None:
        nonlocal last_stamp, sound
        picture = next(pictures)
        pixels = draw_overlay(picture.pixels, frame.faces, colours)
        drawn = av.VideoFrame.from_ndarray(pixels, "rgb24")
        if not container.streams:
            _add_stream(container, drawn.width, drawn.height)
            if clip.kind == "video":
                sound = held.enter_context(closing(Soundtrack(clip.files[0], container)))
        stream = container.streams[0]
        codec = stream.codec_context
        coded = converter.reformat(
            *(drawn, codec.width, codec.height, codec.pix_fmt),
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        last_stamp = max(round(picture.clock / FRAME_RATE / TICK), last_stamp + 1)
        coded.pts, coded.time_base = last_stamp, TICK
        container.mux(stream.encode(coded))
        if sound:
            sound.write_until(float(last_stamp * TICK))

    container: Any
    with av.open(str(path.resolve()), "w") as container, ExitStack() as held:
        container.metadata["comment"] = OVERLAY_MARK
        yield paint
        if sound:
            sound.write_until(last_stamp * TICK + max(1 / (fps or FRAME_RATE), LAST_FRAME_SECONDS))
        for stream in container.streams:
            container.mux(stream.encode())


def _add_stream(container: Any, width: int, height: int) -> None:
    stream = container.add_stream("libx264", round(FRAME_RATE), {"crf": "18", "preset": "veryfast"})
    codec = stream.codec_context
    codec.width, codec.height = width + width % 2, height + height % 2  # as H.264 requires
    codec.pix_fmt, codec.time_base = "yuv420p", TICK
    codec.thread_type = "FRAME"  # so that it encodes while the next frame is drawn
    # Without tags, players guess the colours from the picture's size.
    codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
    codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
