"""Follows each face through a video by where it is and how it looks."""

import math
from dataclasses import dataclass
from itertools import count, product

import cv2
import numpy as np

from twoaspect_jax.inference.detection import Box, Detection

MAX_ABSENCE = 30  # frames at 30 a second; after that, a face comes back as a newcomer
MAX_MOVE = 1.0  # in face sizes
# How far a look may change in one frame, and in MAX_ABSENCE. In test footage one person's changed
# by up to 0.09 and 0.25, and 99% of pairs of different people were over 0.2 apart.
MAX_CHANGE = (0.2, 0.3)
BINS = 10  # for each colour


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
    """Two colour histograms, which differ by person and little by pose.

    The second ignores exposure. The first is steadier when a hand passes. Either may match.
    """
    pixels = cv2.resize(crop, (28, 28), interpolation=cv2.INTER_AREA).reshape(-1, 3).T
    return np.stack([_histogram(pixels / white) for white in (255, 2 * pixels.mean() + 1)])


def _histogram(levels: np.ndarray) -> np.ndarray:
    """Of unit length. A pixel is shared between neighbouring bins, so small changes stay small."""
    places = (BINS - 1) * levels.clip(0, 1)[..., None]
    red, green, blue = (1 - np.abs(places - np.arange(BINS))).clip(0)
    pairs = (red[:, :, None] * green[:, None]).reshape(len(red), -1)
    return np.sqrt(pairs.T @ blue / len(red)).ravel()


def _cost(before: _Track, now: _Track) -> float:
    """Infinite where the two cannot be one person."""
    (x0, y0, w0, h0), (x1, y1, w1, h1) = before.box, now.box
    move = math.dist((x0 + w0 / 2, y0 + h0 / 2, h0), (x1 + w1 / 2, y1 + h1 / 2, h1))
    change = np.linalg.norm(before.look - now.look, axis=1).min()
    allowed = np.interp(now.clock - before.clock, (1, MAX_ABSENCE), MAX_CHANGE)
    costs = move / (MAX_MOVE * max(h0, h1, 1)), change / allowed
    return float(sum(costs)) if max(costs) < 1 else math.inf
