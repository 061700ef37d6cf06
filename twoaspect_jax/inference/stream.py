"""Live video, where no frame can wait for the next."""

import math

import numpy as np

from twoaspect_jax.data.images import as_rgb
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference import pipeline
from twoaspect_jax.inference.media import Picture
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.results import Frame
from twoaspect_jax.inference.watching import Watcher


class Stream:
    """Predicts a live video one frame at a time, and keeps each face's smoothing state."""

    def __init__(self, predictor: Predictor, watcher: Watcher, fps: float):
        self._predictor, self._watcher, self._fps = predictor, watcher, fps
        self._smoother = pipeline.FaceSmoother(predictor)
        self._count, self._time = 0, -math.inf

    def push(self, image: np.ndarray, time: float | None = None) -> Frame:
        """Predicts the next RGB frame at once. `time` is in seconds; by default, 1 / fps later."""
        if time is None:
            time = self._time + 1 / self._fps if self._count else 0.0
        if not self._time <= time < math.inf:
            raise UserError(f"The time {time} does not follow the last frame's, {self._time}.")
        picture = Picture("", self._count, time, as_rgb(image))
        observation = pipeline.observe(picture, self._watcher)
        (group,) = pipeline.with_logits(self._predictor, [observation])
        self._smoother.go_on(group)
        self._count, self._time = self._count + 1, time
        return pipeline.to_frame(self._predictor, group[0])
