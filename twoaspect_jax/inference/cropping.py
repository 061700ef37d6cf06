"""Cuts faces out of a picture. A point is a complex number here, x + iy, so turns are products."""

import cmath
import math

import cv2
import numpy as np

from twoaspect_jax.labels import FACE_SIZE

# Where the eyes, the nose and the mouth's corners lie in an aligned crop.
TEMPLATE = np.array(
    [
        38.2946 + 51.6963j,
        73.5318 + 51.5014j,
        56.0252 + 71.7366j,
        41.5493 + 92.3655j,
        70.7299 + 92.2041j,
    ]
)
TO_MIDDLE = (FACE_SIZE - 1) * (0.5 + 0.5j) - TEMPLATE.mean()


class Pyramid:
    """A picture, and its halvings as they are needed: a warp alone would sample single pixels."""

    def __init__(self, pixels: np.ndarray):
        self.pixels, self._levels = pixels, [pixels]

    def cut(self, centre: complex, step: complex, side: int, stretch: float = 1) -> np.ndarray:
        """A square whose pixels lie `step` apart to the right, and `stretch` times that down."""
        zoom = 2 if abs(step) > 4 / 3 else 1  # cut out larger, and then averaged down
        level, factor = self._level(abs(step) / zoom * 1.5)
        right = step / zoom / factor
        down = 1j * stretch * right
        corner = (
            (centre + 0.5 + 0.5j) / factor - 0.5 - 0.5j - (right + down) * (zoom * side - 1) / 2
        )
        matrix = np.array([right, down, corner])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        size = zoom * side, zoom * side
        square = cv2.warpAffine(level, np.stack([matrix.real, matrix.imag]), size, flags=flags)
        return cv2.resize(square, (side, side), interpolation=cv2.INTER_AREA)

    def shrunk(self, longer_side: int) -> np.ndarray:
        """Never enlarged."""
        size = np.array(self.pixels.shape[1::-1])
        factor = max(size.max() / longer_side, 1)
        smaller = np.rint(size / factor).clip(1).astype(int).tolist()
        return cv2.resize(self._level(factor)[0], smaller, interpolation=cv2.INTER_LINEAR)

    def _level(self, most: float) -> tuple[np.ndarray, int]:
        """The smallest that is shrunk by this much at most, and by how much it is."""
        index = int(math.log2(max(min(most, *self.pixels.shape[:2]), 1)))
        while len(self._levels) <= index:
            last = self._levels[-1]
            height, width = last.shape[0] // 2, last.shape[1] // 2
            even = last[: 2 * height, : 2 * width]
            self._levels.append(cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA))
        return self._levels[index], 2**index


def fit_template(landmarks: np.ndarray) -> tuple[complex, complex]:
    """The centre and step of the crop that best takes five landmarks to the template."""
    mean = landmarks.sum() / len(landmarks)
    spread = landmarks - mean
    step = np.vdot(spread, spread) / np.vdot(spread, TEMPLATE)
    return mean + step * TO_MIDDLE, step


def roll_of(step: complex) -> float:
    """Degrees anticlockwise, as the picture is seen; its y runs down."""
    return -math.degrees(cmath.phase(step))


def turned_by(degrees: float) -> complex:
    return cmath.rect(1, -math.radians(degrees))
