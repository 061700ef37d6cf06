"""Pictures to predictions: detect, track, run the network in batches, smooth each face."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from twoaspect_jax.inference.media import Picture
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.results import Face, Frame
from twoaspect_jax.inference.watching import Sighting, Watcher
from twoaspect_jax.labels import FACE_SIZE

MAX_WAITING = 256  # frames that may wait for a batch of faces to fill


@dataclass(slots=True)
class Observed:
    """A picture without its pixels."""

    source: str
    index: int
    time: float | None
    sightings: list[Sighting]
    logits: np.ndarray | None = None  # [faces, models, outputs]


Group = list[Observed]  # the frames whose faces went through the network together
Observation = tuple[Observed, list[np.ndarray]]  # with its faces' crops


def observe(picture: Picture, watcher: Watcher) -> Observation:
    sightings, crops = watcher.watch(picture)
    return Observed(picture.source, picture.index, picture.time, sightings), crops


def with_logits(predictor: Predictor, observations: Iterable[Observation]) -> Iterator[Group]:
    """Gathers frames until their faces fill a batch."""
    groups: deque[Group] = deque()

    def batches() -> Iterator[np.ndarray]:
        group: Group = []
        crops: list[np.ndarray] = []
        for observed, more in observations:
            full = len(crops) + len(more) > predictor.batch_size
            if group and (full or len(group) == MAX_WAITING):
                groups.append(group)
                yield stack_faces(crops)
                group, crops = [], []
            group.append(observed)
            crops += more
        if group:
            groups.append(group)
            yield stack_faces(crops)

    for logits in predictor.stream_logits(batches()):
        group = groups.popleft()
        ends = np.cumsum([len(observed.sightings) for observed in group])
        for observed, own in zip(group, np.split(logits, ends[:-1]), strict=True):
            observed.logits = own
        yield group


def stack_faces(crops: list[np.ndarray]) -> np.ndarray:
    return np.stack(crops) if crops else np.empty((0, FACE_SIZE, FACE_SIZE, 3), np.uint8)


class FaceSmoother:
    """Smooths logits in place and forward only, with a state for each face."""

    def __init__(self, predictor: Predictor):
        self._predictor = predictor
        self._states: dict[int, np.ndarray] = {}

    def go_on(self, group: Group) -> None:
        """From where the last group ended."""
        for face, rows, gaps, starts in _by_face(group):
            state = self._states.get(face)
            smoothed = self._predictor.smooth_one_way(np.stack(rows), gaps, starts, state)
            self._states[face] = smoothed[-1]
            _write_back(rows, smoothed)


def smooth_whole_video(predictor: Predictor, video: Group) -> None:
    for _, rows, gaps, starts in _by_face(video):
        _write_back(rows, predictor.smooth(np.stack(rows), gaps, starts))


def _by_face(group: Group) -> Iterator[tuple[int, list[np.ndarray], np.ndarray, np.ndarray]]:
    """Each face's rows of logits, as views, with their gaps and starts."""
    rows, gaps = defaultdict(list), defaultdict(list)
    for observed in group:
        assert observed.logits is not None
        for sighting, row in zip(observed.sightings, observed.logits, strict=True):
            rows[sighting.face].append(row)
            gaps[sighting.face].append(sighting.gap)
    for face in rows:
        elapsed = np.array(gaps[face], np.float32)  # None becomes NaN
        yield face, rows[face], np.nan_to_num(elapsed), np.isnan(elapsed)


def _write_back(rows: list[np.ndarray], smoothed: np.ndarray) -> None:
    for row, values in zip(rows, smoothed, strict=True):
        row[...] = values


def to_frame(predictor: Predictor, observed: Observed) -> Frame:
    assert observed.logits is not None
    faces = [
        Face.from_outputs(seen.face, seen.place, outputs, predictor.thresholds, predictor.label_set)
        for seen, outputs in zip(
            observed.sightings, predictor.outputs(observed.logits), strict=True
        )
    ]
    faces.sort(key=lambda face: face.id)
    return Frame(observed.source, observed.index, observed.time, tuple(faces))


def predict_unsmoothed(
    predictor: Predictor, observations: Iterable[Observation]
) -> Iterator[Frame]:
    for group in with_logits(predictor, observations):
        yield from (to_frame(predictor, observed) for observed in group)


def predict_smoothed(
    predictor: Predictor, observations: Iterator[Observation], two_way: bool
) -> Iterator[Frame]:
    """Frames come as they are ready, or all at the end where smoothing also runs backwards."""
    opening = list(islice(observations, 2))
    groups = with_logits(predictor, chain(opening, observations))
    lone_frame = len(opening) < 2  # which whole-video smoothing leaves as it is
    if lone_frame or (two_way and predictor.two_way):
        video = list(chain.from_iterable(groups))
        smooth_whole_video(predictor, video)
        yield from (to_frame(predictor, observed) for observed in video)
        return
    smoother = FaceSmoother(predictor)
    for group in groups:
        smoother.go_on(group)
        yield from (to_frame(predictor, observed) for observed in group)
