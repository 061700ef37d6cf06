"""A face's tilt, from its mirror line. YuNet's landmarks follow only a third of a tilt."""

import cv2
import numpy as np

SIDE, SHIFT = 32, 4  # pixels: the face's height as it is compared, and how far its line may be off
STEP = 4  # degrees between the tilts that are tried
LEAST_SYMMETRY = 0.5  # a correlation; under it, the face is in profile or partly hidden


def tilt(square: np.ndarray, reach: int) -> float | None:
    """Degrees anticlockwise, for an RGB square that is 1.6 times as high as the face amid it.

    None where no tilt under `reach` makes it symmetric.
    """
    side = round(1.6 * SIDE)
    grey = cv2.cvtColor(square, cv2.COLOR_RGB2GRAY).astype(np.float32)
    grey = np.log(cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA) + 8)
    grey = cv2.GaussianBlur(grey, (0, 0), 0.7)
    middle, height, width = (side - 1) / 2, 3 * SIDE // 4, 5 * SIDE // 8
    tilts, symmetries = np.arange(-reach, reach + 1, STEP), []
    for degrees in tilts.tolist():
        matrix = cv2.getRotationMatrix2D((middle, middle), -degrees, 1)
        matrix[:, 2] += (width - 1) / 2 + SHIFT - middle, height / 2 - 1 - middle
        upright = cv2.warpAffine(grey, matrix, (width + 2 * SHIFT, height + 1))
        edges = np.diff(upright, axis=0)  # of brows, eyes and lips, which side light leaves alike
        mirrored = np.ascontiguousarray(edges[:, SHIFT:-SHIFT][:, ::-1])
        symmetries.append(cv2.matchTemplate(edges, mirrored, cv2.TM_CCOEFF_NORMED).max())
    peaks = [i for i in range(1, len(tilts) - 1) if symmetries[i] == max(symmetries[i - 1 : i + 2])]
    best = max(peaks, key=lambda i: symmetries[i], default=None)
    if best is None or symmetries[best] < LEAST_SYMMETRY:
        return None
    near = np.array(symmetries[best - 1 : best + 2])
    return float(np.average(tilts[best - 1 : best + 2], weights=near - near.min() + 1e-6))
