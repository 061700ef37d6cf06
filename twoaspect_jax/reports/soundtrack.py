"""Carries a video's sound over to its overlay, as AAC, which every container and player takes."""

import logging
from collections.abc import Generator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from twoaspect_jax.errors import one_line
from twoaspect_jax.inference.video import LONGEST_PAUSE, may_be_joined, open_video

log = logging.getLogger(__name__)

RATE = 48_000
SLACK = 0.05  # seconds by which the sound may run early before silence is put in


class Soundtrack:
    """It must be made before anything is written to the container."""

    def __init__(self, source: Path, container: Any):
        self._container, self._written = container, 0
        self._sound = _read_sound(source)
        self._next = next(self._sound, None)
        if self._next is not None:
            self._stream = container.add_stream("aac", RATE, layout="stereo")

    def write_until(self, seconds: float) -> None:
        while self._next is not None and self._written < seconds * RATE:
            frame = av.AudioFrame.from_ndarray(self._next, "fltp", "stereo")
            frame.sample_rate, frame.pts, frame.time_base = RATE, self._written, Fraction(1, RATE)
            self._container.mux(self._stream.encode(frame))
            self._written += frame.samples
            self._next = next(self._sound, None)

    def close(self) -> None:
        self._sound.close()


def _read_sound(path: Path) -> Generator[np.ndarray]:
    """[2, samples] that lie end to end from the video's start."""
    try:
        with open_video(path) as container:
            if not container.streams.audio:
                return
            start, position, form = (container.start_time or 0) / av.time_base, 0, None
            for packet in container.demux(container.streams.best("audio")):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:  # the next packet's time leaves silence here
                    continue
                for frame in frames:
                    late = 0 if frame.time is None else frame.time - start - position / RATE
                    if may_be_joined(container) and not -1 < late < LONGEST_PAUSE:
                        start, late = start + late, 0
                    silence = round(late * RATE) if late > SLACK else 0
                    for first in range(0, silence, RATE):
                        yield np.zeros((2, min(silence - first, RATE)), np.float32)
                    position += silence
                    if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                        resampler = av.AudioResampler("fltp", "stereo", RATE)
                    frame.pts = None
                    for part in resampler.resample(frame):
                        position += part.samples
                        yield part.to_ndarray()
    except (av.FFmpegError, ValueError) as error:
        log.warning("The sound of %s cannot be read to its end: %s", path, one_line(error))
