"""How alike two aligned faces look. It is no recognition network, and nothing of it is saved."""

from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

SIDE, MARGIN = 56, 8
EYES_TO_MOUTH = np.s_[MARGIN : -MARGIN - 6, MARGIN:-MARGIN]
INSIDE = np.s_[4:-4, 4:-4]
UNCHANGED = 0.998  # two outlines' product, as from frame to frame; two people's reach 0.97
ITERATIONS = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.01


@dataclass(frozen=True)
class Look:
    """Exposure changes none of these."""

    detail: np.ndarray  # grey, with the same contrast everywhere
    colours: np.ndarray
    outline: np.ndarray  # a short unit vector, by which to choose looks that are worth comparing

    @classmethod
    def of(cls, crop: np.ndarray) -> "Look":
        small = cv2.resize(crop, (SIDE, SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
        small /= small[INSIDE].mean() + 1e-3
        grey = np.log(cv2.cvtColor(small, cv2.COLOR_RGB2GRAY) + 0.15)
        detail = _blur(grey, 0.7) - _blur(grey, 3)
        detail /= np.sqrt(_blur(detail**2, 5)) + detail.std() / 2 + 1e-6
        colours = np.log(_blur(small, 1.5) + 0.15)
        outline = cv2.resize(colours, (7, 7), interpolation=cv2.INTER_AREA).ravel()
        outline -= outline.mean()
        return cls(detail, colours, outline / (np.linalg.norm(outline) + 1e-6))


def difference(one: Look, other: Look) -> float:
    """0 for the same picture, and about 0.4 for two people.

    The two are first laid over each other: the landmarks' noise would outweigh all else.
    """
    if one.outline @ other.outline > UNCHANGED:
        return 0
    middle = np.ascontiguousarray(one.detail[EYES_TO_MOUTH])
    shifts = cv2.matchTemplate(other.detail[:-6], middle, cv2.TM_CCOEFF_NORMED)
    _, likeness, _, (x, y) = cv2.minMaxLoc(shifts)
    warp: np.ndarray = np.array([[1, 0, x], [0, 1, y]], np.float32)
    with suppress(cv2.error):  # it does not converge for faces that are far apart
        likeness, warp = cv2.findTransformECC(
            middle,
            other.detail,
            warp.copy(),
            cv2.MOTION_AFFINE,
            ITERATIONS,
            np.empty(0, np.uint8),
            1,
        )
    warp[:, 2] -= MARGIN * warp[:, :2].sum(axis=1)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    laid = cv2.warpAffine(other.colours, warp, (SIDE, SIDE), None, flags, cv2.BORDER_REPLICATE)
    return float(1 - likeness + 3 * np.median(np.abs(one.colours - laid)[INSIDE])) / 2


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)
