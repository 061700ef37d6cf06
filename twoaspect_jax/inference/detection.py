"""Finds faces: a scan of the picture says where to look, and a close, upright window what is there.

In a video, each face keeps its window from frame to frame, so only newcomers need a scan.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from twoaspect_jax.inference.changes import Changes
from twoaspect_jax.inference.cropping import Pyramid, roll_of, turned_by
from twoaspect_jax.inference.symmetry import tilt
from twoaspect_jax.inference.yunet import YuNet

WINDOW, FACE_HEIGHT = 128, 80  # pixels
MIDDLE = (WINDOW - 1) * (0.5 + 0.5j)
# YuNet's scores. Faces that lie on their side or upside down get up to 0.89.
CONFIDENT, CONFIDENT_IF_TURNED, SURELY_UPRIGHT, WORTH_A_QUICK_LOOK = 0.8, 0.88, 0.91, 0.7
TURNS = (45, -45, 90, -90, 135, -135, 180)
QUICK_SCAN, FINE_SCANS = 320, (640, 1600)  # the picture's longer side
QUICK_SCAN_INTERVAL, FINE_SCAN_INTERVAL = 5, 15  # frames at 30 a second
OWN_MOTION = 0.8  # face heights from its centre, within which a change is no sign of a newcomer
# A window stays while its face is this near its middle, so that a still face's crop stays still.
SLACK, SLACK_DEGREES = 0.1, 4


@dataclass(frozen=True)
class Window:
    centre: complex
    step: complex  # from one of its pixels to the next on the right, in the picture's


@dataclass(frozen=True)
class Detection:
    """In the picture's pixels, as x + iy."""

    confidence: float
    centre: complex
    size: complex  # its width and height, were it upright
    landmarks: np.ndarray
    window: Window

    def holds(self, point: complex) -> bool:
        return abs(point - self.centre) < 0.4 * self.size.imag


class FaceFinder:
    """For one photo, or for the frames of one video. With `scan_size`, each gets a fine scan."""

    def __init__(self, yunet: YuNet, scan_size: int = 0):
        self._yunet, self._scan_size = yunet, scan_size
        self._followed: list[Detection] = []
        self._lost: list[Detection] = []  # since the last fine scan
        self._scanned_at = self._fine_at = -math.inf
        self._changes = Changes()

    def __call__(self, picture: Pyramid, clock: float) -> list[Detection]:
        """From left to right."""
        due = clock - self._fine_at >= FINE_SCAN_INTERVAL - 1e-6
        look = self._look_every_way if due else self._look
        again = [(face, look(picture, face.window)) for face in self._followed]
        lost = [face for face, found in again if not found]
        faces = [found for _, found in again if found]
        faces += filter(None, (self._look(picture, face.window) for face in self._lost))
        self._lost = lost if due else self._lost + lost
        self._fine_at = clock if due else self._fine_at

        fine = due or bool(lost or self._scan_size)
        places = self._changes.sudden(picture)
        for face in faces:
            places = places[abs(places - face.centre) > OWN_MOTION * face.size.imag]
        if fine or len(places) or clock - self._scanned_at >= QUICK_SCAN_INTERVAL - 1e-6:
            self._scanned_at = clock
            for window in self._scan(picture, fine):
                if not any(face.holds(window.centre) for face in faces):
                    faces += filter(None, [self._look_every_way(picture, window)])
        self._followed = []
        for face in sorted(faces, key=lambda face: -face.confidence):
            if not any(other.holds(face.centre) for other in self._followed):
                self._followed.append(face)
        self._lost = [f for f in self._lost if not any(other.holds(f.centre) for other in faces)]
        return sorted(self._followed, key=lambda face: (face.centre.real, face.centre.imag))

    def _scan(self, picture: Pyramid, fine: bool) -> Iterator[Window]:
        longer = max(picture.pixels.shape[:2])
        fine_size = self._scan_size or int(np.clip(2 * longer // 3, *FINE_SCANS))
        sizes = {min(size, longer) for size in (QUICK_SCAN, fine_size if fine else QUICK_SCAN)}
        for size in sorted(sizes):
            for score, (centre, box, *_) in self._yunet(picture.shrunk(size)):
                if (fine or score >= WORTH_A_QUICK_LOOK) and box.imag >= 1:
                    yield Window(centre * longer / size, box.imag * longer / size / FACE_HEIGHT)
        if fine and not self._followed:  # a face on its side may give no sign at all
            size = min(QUICK_SCAN, longer)
            side = np.rot90(picture.shrunk(size))
            for score, (centre, box, *_) in self._yunet(np.ascontiguousarray(side)):
                if score >= WORTH_A_QUICK_LOOK:
                    centre = len(side) - 1 + 1j * centre
                    yield Window(centre * longer / size, box.imag * longer / size / FACE_HEIGHT)

    def _look_every_way(self, picture: Pyramid, window: Window) -> Detection | None:
        face = self._look(picture, window, first=True)
        if face and face.confidence >= SURELY_UPRIGHT:
            return face
        turned = [replace(window, step=abs(window.step) * turned_by(turn)) for turn in (0, *TURNS)]
        glimpses = filter(None, (self._glimpse(picture, window) for window in turned))
        best = max(glimpses, key=lambda found: found.confidence, default=None)
        other = best and self._look(picture, best.window, first=True)
        if not other or other.confidence < (face.confidence + 0.02 if face else 0):
            return face
        upright = abs(roll_of(other.window.step)) < 45
        return other if upright or other.confidence >= CONFIDENT_IF_TURNED else face

    def _look(self, picture: Pyramid, window: Window, first: bool = False) -> Detection | None:
        """Moves and turns the window until its face is upright in the middle."""
        best = None
        for _ in range(3):
            face = self._glimpse(picture, window)
            if not face or (best and face.confidence < min(best.confidence, CONFIDENT)):
                break
            best, step = face, face.size.imag / FACE_HEIGHT * window.step / abs(window.step)
            around = picture.cut(face.centre, step * 2, WINDOW // 2)
            degrees = tilt(around, 40 if first else 16) or 0
            shift = abs(face.centre - window.centre) / face.size.imag
            if max(shift, abs(step / window.step - 1)) < SLACK and abs(degrees) < SLACK_DEGREES:
                break
            window = Window(face.centre, step * turned_by(degrees))
        return best if best and best.confidence >= CONFIDENT else None

    def _glimpse(self, picture: Pyramid, window: Window) -> Detection | None:
        """The face nearest the window's middle, if one is near."""
        found = self._yunet(picture.cut(window.centre, window.step, WINDOW))
        near = [(score, at) for score, at in found if abs(at[0] - MIDDLE) < FACE_HEIGHT / 2]
        if not near:
            return None
        score, points = min(near, key=lambda face: abs(face[1][0] - MIDDLE))
        centre, _, *landmarks = window.centre + (points - MIDDLE) * window.step
        return Detection(score, centre, points[1] * abs(window.step), np.array(landmarks), window)
