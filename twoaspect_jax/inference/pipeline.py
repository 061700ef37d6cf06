"""Pictures to predictions: detect, track, run the network in batches, smooth each face."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from twoaspect_jax.inference.detection import Detection
from twoaspect_jax.inference.media import Picture
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.results import Face, Frame
from twoaspect_jax.inference.tracking import Sighting, Tracker
from twoaspect_jax.labels import FACE_SIZE

Detector = Callable[[np.ndarray], list[Detection]]

MAX_WAITING = 256  # frames that may wait for a batch of faces to fill


@dataclass(slots=True)
class Observed:
    """A picture without its pixels."""

    source: str
    index: int
    time: float | None
    sightings: list[Sighting]
    logits: np.ndarray | None = None  # [faces, models, 22]


Group = list[Observed]  # the frames whose faces went through the network together


def observe(
    picture: Picture, detect: Detector, tracker: Tracker
) -> tuple[Observed, list[np.ndarray]]:
    detections = detect(picture.pixels)
    sightings = tracker.follow(detections, picture.clock)
    observed = Observed(picture.source, picture.index, picture.time, sightings)
    return observed, [detection.crop for detection in detections]


def with_logits(
    predictor: Predictor, observations: Iterable[tuple[Observed, list[np.ndarray]]]
) -> Iterator[Group]:
    """Gathers frames until their faces fill a batch."""
    groups: deque[Group] = deque()

    def batches() -> Iterator[np.ndarray]:
        group: Group = []
        crops: list[np.ndarray] = []
        for observed, more in observations:
            if group and (
                len(crops) + len(more) > predictor.batch_size or len(group) == MAX_WAITING
            ):
                groups.append(group)
                yield _stack(crops)
                group, crops = [], []
            group.append(observed)
            crops += more
        if group:
            groups.append(group)
            yield _stack(crops)

    for logits in predictor.stream_logits(batches()):
        group = groups.popleft()
        ends = np.cumsum([len(observed.sightings) for observed in group])
        for observed, own in zip(group, np.split(logits, ends[:-1]), strict=True):
            observed.logits = own
        yield group


def _stack(crops: list[np.ndarray]) -> np.ndarray:
    return np.array(crops, np.uint8).reshape(-1, FACE_SIZE, FACE_SIZE, 3)


class FaceSmoother:
    """Smooths logits in place, with a state for each face."""

    def __init__(self, predictor: Predictor):
        self._predictor = predictor
        self._states: dict[int, np.ndarray] = {}

    def go_on(self, group: Group) -> None:
        """Forward only, from where the last group ended."""
        for face, rows, timeline in _by_face(group):
            smoothed = self._predictor.smooth_one_way(
                np.stack(rows), *timeline, self._states.get(face)
            )
            self._states[face] = smoothed[-1]
            _write_back(rows, smoothed)

    def whole(self, group: Group) -> None:
        for _, rows, timeline in _by_face(group):
            _write_back(rows, self._predictor.smooth(np.stack(rows), *timeline))


def _by_face(group: Group) -> Iterator[tuple[int, list[np.ndarray], tuple[np.ndarray, np.ndarray]]]:
    """Each face's rows of logits, as views, with their gaps and starts."""
    rows, gaps = defaultdict(list), defaultdict(list)
    for observed in group:
        assert observed.logits is not None
        for sighting, row in zip(observed.sightings, observed.logits, strict=True):
            rows[sighting.face].append(row)
            gaps[sighting.face].append(sighting.gap)
    for face in rows:
        elapsed = np.array(gaps[face], np.float32)  # None becomes NaN
        yield face, rows[face], (np.nan_to_num(elapsed), np.isnan(elapsed))


def _write_back(rows: list[np.ndarray], smoothed: np.ndarray) -> None:
    for row, values in zip(rows, smoothed, strict=True):
        row[...] = values


def to_frame(predictor: Predictor, observed: Observed) -> Frame:
    assert observed.logits is not None
    limits = predictor.au_limits()
    pairs = zip(observed.sightings, predictor.outputs(observed.logits), strict=True)
    faces = [Face.from_outputs(seen.face, seen.box, outputs, limits) for seen, outputs in pairs]
    return Frame(
        observed.source, observed.index, observed.time, tuple(sorted(faces, key=lambda f: f.id))
    )


def predict_photos(
    predictor: Predictor, detect: Detector, photos: Iterable[Picture]
) -> Iterator[Frame]:
    """Photos share batches and nothing else: none is smoothed."""
    observations = (observe(photo, detect, Tracker()) for photo in photos)
    for group in with_logits(predictor, observations):
        yield from (to_frame(predictor, observed) for observed in group)


def predict_video(
    predictor: Predictor,
    detect: Detector,
    tracker: Tracker,
    pictures: Iterable[Picture],
    two_way: bool,
) -> Iterator[Frame]:
    """Frames come as they are ready, or all at the end where smoothing also runs backwards."""
    observations = (observe(picture, detect, tracker) for picture in pictures)
    opening = list(islice(observations, 2))
    groups = with_logits(predictor, chain(opening, observations))
    smoother, smooth = FaceSmoother(predictor), FaceSmoother.go_on
    if len(opening) < 2 or (two_way and predictor.two_way):  # a lone frame is left as it is
        groups, smooth = iter([list(chain.from_iterable(groups))]), FaceSmoother.whole
    for group in groups:
        smooth(smoother, group)
        yield from (to_frame(predictor, observed) for observed in group)
