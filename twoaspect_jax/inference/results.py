"""What a model says about a frame, and the CSV file that holds it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from twoaspect_jax.files import is_stream
from twoaspect_jax.labels import FACE_COLUMNS, POSE_COLUMNS, LabelSet
from twoaspect_jax.outputs import Kind, begins_with_line, holds_data
from twoaspect_jax.spreadsheets import write_row

Box = tuple[float, float, float, float]  # x, y, width and height in the upright picture


class Place(NamedTuple):
    """Where a face is. Of an aligned crop, only the box is known."""

    box: Box
    confidence: float | None = None
    roll: float | None = None
    landmarks: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Face:
    """What the model was not trained for is None, or absent from its dictionary."""

    id: int  # the same person keeps it through a video
    box: Box
    valence: float | None
    arousal: float | None
    expression: str | None  # the most probable
    expressions: dict[str, float]  # probabilities by name
    aus: dict[str, float]
    active_aus: tuple[str, ...]  # those above the model's thresholds
    confidence: float | None = None  # the detector's
    roll: float | None = None  # degrees anticlockwise
    landmarks: tuple[tuple[float, float], ...] = ()  # x and y of labels.LANDMARKS

    @classmethod
    def from_outputs(
        cls,
        id: int,
        place: Place,
        outputs: np.ndarray,
        thresholds: np.ndarray,
        label_set: LabelSet,
    ) -> "Face":
        def known(task: str) -> dict[str, float]:
            values = outputs[label_set.output_slices[task]].tolist()
            pairs = zip(label_set.names_of(task), values, strict=True)
            return {name: value for name, value in pairs if not math.isnan(value)}

        va, expressions, aus = known("va"), known("expression"), known("au")
        threshold_of = dict(zip(label_set.action_units, thresholds.tolist(), strict=True))
        return cls(
            id,
            **place._asdict(),
            valence=va.get("valence"),
            arousal=va.get("arousal"),
            expression=max(expressions, key=lambda name: expressions[name], default=None),
            expressions=expressions,
            aus=aus,
            active_aus=tuple(au for au in aus if aus[au] > threshold_of[au]),
        )

    def outputs(self, label_set: LabelSet) -> list[float | None]:
        """In the order of the label set's output_names."""
        va = [self.valence, self.arousal] if label_set.valence_arousal else []
        expressions = map(self.expressions.get, label_set.expressions)
        return [*va, *expressions, *map(self.aus.get, label_set.action_units)]


@dataclass(frozen=True, slots=True)
class Frame:
    """A picture's faces, in the order of their ids."""

    source: str  # the file; empty for an array
    index: int
    time: float | None  # seconds from the video's start; None for a photo or a crop
    faces: tuple[Face, ...]


def csv_columns(label_set: LabelSet) -> list[str]:
    outputs = _with_expression(label_set.output_names, "expression", label_set)
    return [*FACE_COLUMNS, *outputs, *POSE_COLUMNS]


def csv_rows(frame: Frame, label_set: LabelSet) -> Iterator[list[object]]:
    """One for each face, or one with empty predictions for a frame that has none."""
    start: list[object] = [frame.source, frame.index, _decimal(frame.time)]
    for face in frame.faces:
        box = [_decimal(side, 1) for side in face.box]
        outputs = map(_decimal, face.outputs(label_set))
        fields = _with_expression(outputs, face.expression or "", label_set)
        landmarks = [_decimal(place, 1) for point in face.landmarks for place in point]
        pose = _decimal(face.confidence, 3), _decimal(face.roll, 1), *landmarks
        yield [*start, face.id, *box, *fields, *pose, *[""] * (len(POSE_COLUMNS) - len(pose))]
    if not frame.faces:
        yield start + [""] * (len(csv_columns(label_set)) - len(start))


def _with_expression(outputs: Iterable[str], expression: str, label_set: LabelSet) -> list[str]:
    """The most probable expression stands before the probabilities."""
    fields = list(outputs)
    if label_set.expressions:
        fields.insert(label_set.output_slices["expression"].start, expression)
    return fields


@contextmanager
def csv_file(label_set: LabelSet, path: Path) -> Iterator[Callable[[Frame], None]]:
    """Rows reach the file as they are written, so that even a kill keeps those already made."""
    goes_on = not is_stream(path) and holds_data(path)
    with path.open("a", 1, encoding="utf-8", errors="backslashreplace", newline="") as file:
        if not goes_on:
            write_row(file, csv_columns(label_set))
        yield partial(write_frame, file, label_set)


def write_frame(file: TextIO, label_set: LabelSet, frame: Frame) -> None:
    for row in csv_rows(frame, label_set):
        write_row(file, row)


def table_kind(label_set: LabelSet) -> Kind:
    """By its whole header: a table to which a user has added columns holds their work too."""
    header = ",".join(csv_columns(label_set))
    return Kind("a table of these labels' predictions", lambda path: begins_with_line(path, header))


def _decimal(number: float | None, places: int = 6) -> str:
    return "" if number is None else f"{number:.{places}f}"
