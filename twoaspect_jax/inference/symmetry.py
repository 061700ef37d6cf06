"""A face's tilt, from its mirror line. YuNet's landmarks follow only a third of a tilt."""

from functools import cache

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SQUARE, WIDTH, HEIGHT = 51, 20, 24  # pixels: all of it, and the strip of the face that is compared
SHIFT = 4  # pixels, by which the face's line may be off
STEP = 4  # degrees between the tilts that are tried
LEAST_SYMMETRY = 0.5  # a correlation; under it, the face is in profile or partly hidden


def tilt(square: np.ndarray, reach: int) -> float | None:
    """Degrees anticlockwise, for an RGB square that is 1.6 times as high as the face amid it.

    None where no tilt under `reach` makes it symmetric.
    """
    grey = cv2.cvtColor(square, cv2.COLOR_RGB2GRAY).astype(np.float32)
    grey = np.log(cv2.resize(grey, (SQUARE, SQUARE), interpolation=cv2.INTER_AREA) + 8)
    grey = cv2.GaussianBlur(grey, (0, 0), 0.7)
    tilts, places = _turned_places(reach)
    upright = cv2.remap(grey, places, None, cv2.INTER_LINEAR).reshape(len(tilts), -1, HEIGHT + 1)
    edges = np.diff(upright)  # of brows, eyes and lips, which side light leaves alike
    strips = sliding_window_view(edges, (WIDTH, HEIGHT), axis=(1, 2))[:, :, 0]
    mirrored = _unit(strips[:, SHIFT, None, ::-1])
    symmetries = np.vecdot(_unit(strips), mirrored).max(axis=1).tolist()
    peaks = [i for i in range(1, len(tilts) - 1) if symmetries[i] == max(symmetries[i - 1 : i + 2])]
    best = max(peaks, key=lambda i: symmetries[i], default=None)
    if best is None or symmetries[best] < LEAST_SYMMETRY:
        return None
    near = np.array(symmetries[best - 1 : best + 2])
    return float(np.average(tilts[best - 1 : best + 2], weights=near - near.min() + 1e-6))


@cache
def _turned_places(reach: int) -> tuple[np.ndarray, np.ndarray]:
    """The tilts, and for each where the upright face's columns lie: [tilts * columns, rows, 2]."""
    tilts = np.arange(-reach, reach + 1, STEP)
    across = np.arange(WIDTH + 2 * SHIFT) - (WIDTH - 1) / 2 - SHIFT
    down = np.arange(HEIGHT + 1) - (HEIGHT / 2 - 1)
    turns = np.exp(-1j * np.radians(tilts))[:, None, None]
    places = (SQUARE - 1) * (0.5 + 0.5j) + turns * (across[:, None] + 1j * down)
    return tilts, places.astype(np.complex64).view(np.float32).reshape(-1, len(down), 2)


def _unit(strips: np.ndarray) -> np.ndarray:
    """As vectors whose products are correlations."""
    flat = strips.reshape(*strips.shape[:2], -1)
    flat = flat - flat.mean(axis=-1, keepdims=True)
    return flat / (np.sqrt(np.vecdot(flat, flat))[..., None] + 1e-9)
