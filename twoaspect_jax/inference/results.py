"""What a model says about a frame, and the CSV file that holds it."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twoaspect_jax.labels import AU, AUS, EXPRESSION, EXPRESSIONS, OUTPUT_NAMES, VA

COLUMNS = (
    *("source", "frame", "time", "face", "x", "y", "width", "height"),
    *(*OUTPUT_NAMES[VA], "expression", *OUTPUT_NAMES[EXPRESSION], *OUTPUT_NAMES[AU]),
)


@dataclass(frozen=True, slots=True)
class Face:
    id: int  # the same person keeps it through a video
    box: tuple[float, float, float, float]  # x, y, width and height in the upright picture
    valence: float
    arousal: float
    expression: str  # the most probable
    expressions: dict[str, float]  # probabilities by name
    aus: dict[str, float]
    active_aus: tuple[str, ...]  # those above the model's thresholds

    @classmethod
    def from_outputs(
        cls,
        id: int,
        box: tuple[float, float, float, float],
        outputs: np.ndarray,
        limits: np.ndarray,
    ) -> "Face":
        valence, arousal = outputs[VA].tolist()
        expression = EXPRESSIONS[outputs[EXPRESSION].argmax()]
        expressions = dict(zip(EXPRESSIONS, outputs[EXPRESSION].tolist(), strict=True))
        aus = dict(zip(AUS, outputs[AU].tolist(), strict=True))
        active = tuple(au for au, on in zip(AUS, outputs[AU] > limits, strict=True) if on)
        return cls(id, box, valence, arousal, expression, expressions, aus, active)


@dataclass(frozen=True, slots=True)
class Frame:
    source: str  # the file; empty for an array
    index: int
    time: float | None  # seconds from the video's start; None for a photo or a crop
    faces: tuple[Face, ...]


def csv_rows(frame: Frame) -> Iterator[list[object]]:
    """One for each face, or one with empty predictions for a frame that has none."""
    # A spreadsheet would run such a name as a formula. After ./ it is text, and the same path.
    risky = frame.source.lstrip().startswith(("=", "+", "-", "@"))
    time = "" if frame.time is None else f"{frame.time:.6f}"
    start: list[object] = [f"./{frame.source}" if risky else frame.source, frame.index, time]
    for face in frame.faces:
        numbers = face.valence, face.arousal, *face.expressions.values(), *face.aus.values()
        valence, arousal, *probabilities = (f"{number:.6f}" for number in numbers)
        box = (f"{side:.1f}" for side in face.box)
        yield [*start, face.id, *box, valence, arousal, face.expression, *probabilities]
    if not frame.faces:
        yield start + [""] * (len(COLUMNS) - len(start))


@contextmanager
def csv_writer(path: Path) -> Iterator[Any]:
    """Rows reach the file as they are written, so that a failure keeps those already made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(
        "w", buffering=1, encoding="utf-8", errors="backslashreplace", newline=""
    ) as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        yield writer
