"""Follows each face through a video by where it is and how it looks."""

import math
from dataclasses import dataclass
from itertools import count, product

import cv2
import numpy as np

from twoaspect_jax.inference.detection import Box, Detection

MAX_ABSENCE = 30  # frames at 30 a second; after that, a face comes back as a newcomer
MAX_MOVE = 1.0  # in face sizes
MAX_CHANGE = 0.3  # of look: see _look


@dataclass(frozen=True)
class Sighting:
    face: int
    box: Box
    gap: float | None  # frames since this face was last seen; None the first time


@dataclass(frozen=True)
class _Track:
    box: Box
    look: np.ndarray
    clock: float


class Tracker:
    """`one_face` takes every picture for the same person, as with aligned crops."""

    def __init__(self, one_face: bool = False):
        self._one_face = one_face
        self._tracks: dict[int, _Track] = {}
        self._ids = count()
        self._last_clock = -math.inf

    def follow(self, detections: list[Detection], clock: float) -> list[Sighting]:
        """One sighting for each detection, in their order."""
        self._tracks = {
            face: track
            for face, track in self._tracks.items()
            if track.clock == self._last_clock or clock - track.clock <= MAX_ABSENCE
        }
        self._last_clock = clock
        seen = [_Track(found.box, _look(found.crop), clock) for found in detections]
        costs = [
            (0 if self._one_face else _cost(self._tracks[face], seen[index]), face, index)
            for face, index in product(self._tracks, range(len(seen)))
        ]
        matches: dict[int, int] = {}
        for cost, face, index in sorted(costs):
            if cost < math.inf and index not in matches and face not in matches.values():
                matches[index] = face

        sightings = []
        for index, track in enumerate(seen):
            face = matches[index] if index in matches else next(self._ids)
            gap = max(clock - self._tracks[face].clock, 0) if index in matches else None
            self._tracks[face] = track
            sightings.append(Sighting(face, track.box, gap))
        return sightings


def _look(crop: np.ndarray) -> np.ndarray:
    """A thumbnail of unit length, without its overall brightness and contrast."""
    thumbnail = cv2.resize(crop, (16, 16), interpolation=cv2.INTER_AREA).astype(np.float32)
    thumbnail -= thumbnail.mean()
    return thumbnail / (np.linalg.norm(thumbnail) + 1e-6)


def _cost(before: _Track, now: _Track) -> float:
    (x0, y0, w0, h0), (x1, y1, w1, h1) = before.box, now.box
    move = math.dist((x0 + w0 / 2, y0 + h0 / 2, h0), (x1 + w1 / 2, y1 + h1 / 2, h1)) / max(
        h0, h1, 1
    )
    change = float(np.linalg.norm(before.look - now.look))
    return (
        move / MAX_MOVE + change / MAX_CHANGE
        if move < MAX_MOVE and change < MAX_CHANGE
        else math.inf
    )
