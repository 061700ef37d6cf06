"""Videos that tests write, and predictions as arrays."""

from fractions import Fraction

import av
import numpy as np

from twoaspect_jax.inference.media import Clip
from twoaspect_jax.labels import CHALLENGE


def read_video(path):
    """Its pictures, and what was wrong with it."""
    problems = []
    return list(Clip.of(path).pictures(problems)), problems


def write_video(path, frames, times=None, rotation=0, flipped=False):
    """Lossless, so that a file and its arrays hold the same pixels."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264rgb", 30, {"crf": "0", "preset": "ultrafast"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *frames[0].shape[:2], "rgb24"
        codec.time_base = tick = Fraction(1, 3000)
        if rotation or flipped:
            stream.set_display_rotation(rotation, hflip=flipped)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = round((times[index] if times else index / 30) / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers(frames):
    return np.array([face.outputs(CHALLENGE) for frame in frames for face in frame.faces])


def assert_same(found, wanted):
    found, wanted = numbers(found), numbers(wanted)
    assert len(wanted)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
