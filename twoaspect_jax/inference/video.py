"""A video file's frames, with their times, upright and in the colours that a player shows."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

from twoaspect_jax.data.images import MAX_PIXELS, check_size
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference import hdr
from twoaspect_jax.labels import FRAME_RATE

STATES_ITS_LENGTH = ("mov", "matroska", "avi")  # other containers' lengths are guesses
LENGTH_SLACK = 0.5  # seconds
LONGEST_PAUSE = 10  # seconds; in formats that are joined end to end, a longer one is a joint


def read_frames(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Seconds and RGB pixels. Damage raises UserError after every frame that could be read."""
    return ((time, pixels()) for time, pixels in decode_frames(path))


def decode_frames(path: Path) -> Iterator[tuple[float, Callable[[], np.ndarray]]]:
    """The same, with pixels that are converted only if they are asked for."""
    count, faults = 0, list[str]()
    try:
        with open_video(path) as container:
            stream = _video_stream(path, container)
            clock = _Clock(container, stream)
            stretch = stream.sample_aspect_ratio or Fraction(1)  # some cameras' pixels are oblong
            for frame in _decode(container, stream, faults):
                width = round(frame.width * stretch)
                check_size(path, width, frame.height)
                yield clock.time_of(frame), partial(_pixels, path, frame, width)
                count += 1
    except MemoryError:  # FFmpeg's is also an FFmpegError
        raise
    except av.FFmpegError as error:
        if isinstance(error, PermissionError):
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        faults.append(error.strerror or str(error))
    if faults:
        read = f"{count} frames were read" if count else "it has no readable frame"
        raise UserError(f"{path} is damaged or cut short: {faults[0]}; {read}.")
    if not count:
        raise UserError(f"{path} has no readable frame.")


def count_frames(path: Path) -> int | None:
    """None where the file does not say."""
    try:
        with open_video(path) as container:
            return _video_stream(path, container).frames or None
    except (av.FFmpegError, UserError):
        return None


def open_video(path: Path) -> Any:
    # A playlist in disguise must not reach the network, nor a huge frame be decoded while probing.
    options = {"protocol_whitelist": "file", "max_pixels": str(MAX_PIXELS)}
    return av.open(str(path.resolve()), options=options)


def _video_stream(path: Path, container: Any) -> Any:
    if not container.streams.video:
        raise UserError(f"{path} has no video track.")
    stream = container.streams.best("video") or container.streams.video[0]
    if stream.codec_context is None:
        raise UserError(f"{path} is in a format that FFmpeg has no decoder for; save it as H.264.")
    check_size(path, stream.codec_context.width, stream.codec_context.height)
    return stream


def may_be_joined(container: Any) -> bool:
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


def _decode(container: Any, stream: Any, faults: list[str]) -> Iterator[Any]:
    """FFmpeg ends a truncated file quietly, and paints over damage; both add to `faults`."""
    end = 0.0
    for packet in container.demux():
        if packet.pts is not None or packet.dts is not None:
            stamp = packet.dts if packet.pts is None else packet.pts
            end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        try:
            frames = packet.decode()
        except MemoryError:
            raise
        except av.FFmpegError as error:
            faults.append(f"a frame near {end:.1f} s cannot be decoded ({error.strerror})")
            continue
        # At a joint, a whole packet is marked, as its counter starts again.
        marked = packet.is_corrupt and not may_be_joined(container)
        if marked or any(frame.is_corrupt for frame in frames):
            faults.append(f"a frame near {end:.1f} s could be only partly decoded")
        yield from frames
    length = (container.duration or 0) / av.time_base
    if container.format.name.startswith(STATES_ITS_LENGTH) and end < length - LENGTH_SLACK:
        faults.insert(0, f"it ends at {end:.1f} s of {length:.1f}")


class _Clock:
    """Seconds from the start, which never run back. A frame without a usable stamp comes next."""

    def __init__(self, container: Any, stream: Any):
        self._joined, self._tick = may_be_joined(container), stream.time_base
        self._usual_duration = 1 / float(stream.guessed_rate or FRAME_RATE)
        self._offset = -(container.start_time or 0) / av.time_base
        self._last, self._next = 0.0, 0.0
        # AVI has no presentation stamps, and those that FFmpeg makes up are out of order.
        self._by_decoding = self._unanchored = container.format.name == "avi"

    def time_of(self, frame: Any) -> float:
        time = self._stamped(frame)
        if time is not None and self._next:
            runs_back = time < self._last
            leaps = self._joined and time > self._next + LONGEST_PAUSE
            self._unanchored |= runs_back or leaps
            self._by_decoding |= runs_back and not self._joined  # as in a copy made from an AVI
            time = self._stamped(frame)
        if time is None:
            time = self._next
        elif self._unanchored:
            self._offset += self._next - time
            time, self._unanchored = self._next, False
        self._last = max(time, 0)
        self._next = self._last + (float(frame.duration * self._tick) or self._usual_duration)
        return self._last

    def _stamped(self, frame: Any) -> float | None:
        stamp = frame.dts if self._by_decoding else frame.pts
        return None if stamp is None else float(stamp * self._tick) + self._offset


def _pixels(path: Path, frame: Any, width: int) -> np.ndarray:
    try:
        return _upright(_rgb(frame, width), frame)
    except MemoryError:
        raise
    except av.FFmpegError as error:
        raise UserError(f"{path} has a frame that cannot be shown: {error.strerror}.") from None


def _rgb(frame: Any, width: int) -> np.ndarray:
    if frame.color_trc in (hdr.HLG, hdr.PQ):
        deep = frame.to_ndarray(width=width, format="rgb48le")
        return hdr.to_srgb(deep, frame.color_trc, frame.color_primaries)
    return frame.to_ndarray(width=width, format="rgb24")


def _upright(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """The display matrix shows the point (x, y) at (a x + c y, b x + d y). It may hold a flip."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)
