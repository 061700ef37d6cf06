"""The face that each label is about. Where that is not certain, there is none."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from twoaspect_jax.importing.labelled import LeftOut, Span
from twoaspect_jax.inference.media import Clip, Picture
from twoaspect_jax.inference.sampling import EARLY, TRACKING_FPS, sampler
from twoaspect_jax.inference.watching import Sighting, Watcher
from twoaspect_jax.labels import FRAME_RATE

SEVERAL = "several faces; a sheet's face column can say which"


@dataclass(frozen=True)
class LabelledFace:
    index: int
    time: float | None
    clock: float
    span: Span
    track: int
    jpeg: bytes


def labelled_faces(
    clip: Clip, spans: list[Span], watcher: Watcher, fps: float, left_out: list[LeftOut]
) -> list[LabelledFace]:
    """In the order of their frames. A frame that several rows label is there for each."""
    source, problems = str(clip.files[0]), list[str]()
    faces: dict[Span, list[LabelledFace]] = defaultdict(list)
    missed: dict[Span, Counter[str]] = defaultdict(Counter)
    alone = Counter[int]()  # by track: the frames that it has to itself, less those that it shares
    for picture, due in _labelled_pictures(clip, spans, fps, problems):
        if not due:
            watcher.glance(picture)
            continue
        sightings, crops = watcher.watch(picture)
        alone.update({seen.face: 1 if len(sightings) == 1 else -1 for seen in sightings})
        for span in due:
            chosen = _choose(sightings, span.face)
            if isinstance(chosen, str):
                missed[span][chosen] += 1
                continue
            _, jpeg = cv2.imencode(".jpg", crops[chosen][..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])
            place = picture.index, picture.time, picture.clock
            faces[span].append(LabelledFace(*place, span, sightings[chosen].face, jpeg.tobytes()))

    for span in spans:
        # A face that is alone for a moment may be the wrong one of two.
        tracks = {face.track for face in faces[span]}
        unsure = len(tracks) > 1 or (len(faces[span]) == 1 and alone[min(tracks)] < 0)
        if not span.face and (unsure or missed[span][SEVERAL] > len(faces[span])):
            missed[span][SEVERAL] += len(faces.pop(span))
        if not faces[span] and not missed[span].total() and not problems:
            left_out.append(LeftOut(source, span.origin, "the file has no frame there"))
        left_out += [LeftOut(source, span.origin, *why) for why in (+missed[span]).items()]
    left_out += [LeftOut(source, problem, "cannot be read whole") for problem in problems]
    return sorted((face for found in faces.values() for face in found), key=lambda face: face.index)


def _labelled_pictures(
    clip: Clip, spans: list[Span], fps: float, problems: list[str]
) -> Iterator[tuple[Picture, list[Span]]]:
    """`fps` a second and each span's first, with the spans that they are taken for."""
    waiting = [
        deque(sorted((s for s in spans if s.in_frames == kind), key=lambda span: span.start))
        for kind in (False, True)
    ]
    is_due, is_tracked = sampler(fps), sampler(TRACKING_FPS)
    current: list[Span] = []
    due: list[Span] = []
    index = -1

    def wanted(clock: float) -> bool:
        nonlocal current, due, index
        index += 1
        position = clock / FRAME_RATE + EARLY, index
        begun = []
        for queue, now in zip(waiting, position, strict=True):
            while queue and queue[0].start <= now:
                begun.append(queue.popleft())
        current = [span for span in current + begun if position[span.in_frames] < span.end]
        sampled, tracked = is_due(clock), is_tracked(clock)
        due = current if sampled or any(span in current for span in begun) else []
        return bool(due or (current and tracked))

    for picture in clip.pictures(problems, wanted):
        yield picture, due


def _choose(sightings: list[Sighting], which: str) -> int | str:
    """Its place among them, from left to right, or why there is none."""
    if not sightings:
        return "no face was found"
    if which == "largest":
        return max(
            range(len(sightings)), key=lambda index: math.prod(sightings[index].place.box[2:])
        )
    if which:
        return "one face, which may be either" if len(sightings) < 2 else -(which == "right")
    return 0 if len(sightings) == 1 else SEVERAL


def merge_labels(faces: list[LabelledFace]) -> np.ndarray | None:
    """Of one face in one frame, where rows label different tasks. None if they disagree."""
    rows = np.array([face.span.labels for face in faces], float)
    highest, lowest = np.fmax.reduce(rows), np.fmin.reduce(rows)
    return highest if np.array_equal(highest, lowest, equal_nan=True) else None
