"""Where a video's picture has changed at once, as it does when someone appears."""

import cv2
import numpy as np

from twoaspect_jax.inference.cropping import Pyramid

CELLS = 32  # along the longer side: a face that a quick scan finds covers a few
SUDDEN = 0.15  # a share of a cell's brightness, so that dark footage counts too
NOISE = 3  # levels


class Changes:
    def __init__(self) -> None:
        self._last = np.empty((0, 0, 3), np.uint8)

    def sudden(self, picture: Pyramid) -> np.ndarray:
        """The centres, as x + iy, of the cells that differ from the last picture's."""
        last, cells = self._last, picture.shrunk(CELLS)
        self._last = cells
        if last.shape != cells.shape:
            last = np.zeros_like(cells)
        changed = cv2.absdiff(cells, last) > SUDDEN * np.maximum(cells, last) + NOISE
        rows, columns = np.nonzero(changed.any(axis=-1))
        side = max(picture.pixels.shape[:2]) / max(cells.shape[:2])
        return (columns + 1j * rows + 0.5 + 0.5j) * side
