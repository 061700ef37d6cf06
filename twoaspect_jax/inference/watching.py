"""From each picture of a video to its faces: who they are, where, and the crops for the model."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from twoaspect_jax.data.images import as_face
from twoaspect_jax.inference.appearance import Look
from twoaspect_jax.inference.cropping import Pyramid, fit_template, roll_of, turned_by
from twoaspect_jax.inference.detection import Detection, FaceFinder
from twoaspect_jax.inference.media import Picture
from twoaspect_jax.inference.results import Place
from twoaspect_jax.inference.tracking import MOMENT, Tracker
from twoaspect_jax.labels import FACE_SIZE

# A box is cut out as it is up to the first tilt, in degrees, and fully upright from the second.
BOX_TILTS = 10, 20


@dataclass(frozen=True, slots=True)
class Sighting:
    face: int
    place: Place
    gap: float | None  # frames since this face was last seen; None where its smoothing starts


Seen = tuple[list[Sighting], list[np.ndarray]]  # with a uint8 RGB crop of each


class CropWatcher:
    """Takes every picture for a crop of the same person."""

    def __init__(self, side: int = FACE_SIZE):
        self._side = side
        self._clock: float | None = None

    def glance(self, picture: Picture) -> None:
        pass

    def watch(self, picture: Picture) -> Seen:
        gap = None if self._clock is None else max(picture.clock - self._clock, 0)
        self._clock = picture.clock
        height, width = picture.pixels.shape[:2]
        # A copy: it waits for a batch, and a camera may reuse its buffer.
        crop = as_face(picture.pixels, self._side).copy()
        return [Sighting(0, Place((0, 0, width, height)), gap)], [crop]


class FaceWatcher:
    """Its crops are aligned or, with `box_side`, the detector's boxes at that size."""

    def __init__(self, find: FaceFinder, box_side: int = 0):
        self._find, self._box_side = find, box_side
        self._tracker = Tracker()
        self._last_seen: dict[int, float] = {}
        self._clock = -math.inf

    def glance(self, picture: Picture) -> None:
        """Keeps track of people in a picture that is not predicted."""
        self._follow(Pyramid(picture.pixels), picture.clock)

    def watch(self, picture: Picture) -> Seen:
        """From left to right."""
        pyramid, clock = Pyramid(picture.pixels), picture.clock
        faces, ids, crops = self._follow(pyramid, clock)
        self._last_seen = {
            id: then
            for id, then in self._last_seen.items()
            if then == self._clock or clock - then <= MOMENT
        }
        gaps = [clock - self._last_seen[id] if id in self._last_seen else None for id in ids]
        self._last_seen |= dict.fromkeys(ids, clock)
        self._clock = clock
        places = list(map(_place, faces))
        if self._box_side:
            pairs = zip(faces, places, strict=True)
            crops = [_box_crop(pyramid, face, place, self._box_side) for face, place in pairs]
        return list(map(Sighting, ids, places, gaps)), crops

    def _follow(
        self, picture: Pyramid, clock: float
    ) -> tuple[list[Detection], list[int], list[np.ndarray]]:
        faces = self._find(picture, clock)
        crops = [picture.cut(*fit_template(face.landmarks), FACE_SIZE) for face in faces]
        return faces, self._tracker.follow(faces, list(map(Look.of, crops)), clock), crops


Watcher = CropWatcher | FaceWatcher


def _place(face: Detection) -> Place:
    roll = roll_of(fit_template(face.landmarks)[1])
    # The box around the face's oval, which is the detector's own where the face is upright.
    cos, sin = math.cos(math.radians(roll)), math.sin(math.radians(roll))
    across, down = face.size.real, face.size.imag
    width, height = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
    box = float(face.centre.real - width / 2), float(face.centre.imag - height / 2), width, height
    landmarks = tuple((point.real, point.imag) for point in face.landmarks.tolist())
    return Place(box, face.confidence, roll, landmarks)


def _box_crop(picture: Pyramid, face: Detection, place: Place, side: int) -> np.ndarray:
    assert place.roll is not None
    if turn := place.roll * float(np.interp(abs(place.roll), BOX_TILTS, (0, 1))):
        step = face.size.real / side * turned_by(turn)
        return picture.cut(face.centre, step, side, face.size.imag / face.size.real)
    (x, y, width, height), last = place.box, np.array(picture.pixels.shape[1::-1]) - 1
    left, top = np.rint([x, y]).astype(int).clip(0, last)
    right, bottom = np.rint([x + width, y + height]).astype(int).clip([left + 1, top + 1])
    return cv2.resize(picture.pixels[top:bottom, left:right], (side, side))  # as its maker does
