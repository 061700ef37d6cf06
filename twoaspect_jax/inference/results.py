"""What a model says about a frame, and the CSV file that holds it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twoaspect_jax.labels import AU, AUS, EXPRESSION, EXPRESSIONS, OUTPUT_NAMES, VA
from twoaspect_jax.outputs import Kind
from twoaspect_jax.spreadsheets import write_row

COLUMNS = (
    *("source", "frame", "time", "face", "x", "y", "width", "height"),
    *(*OUTPUT_NAMES[VA], "expression", *OUTPUT_NAMES[EXPRESSION], *OUTPUT_NAMES[AU]),
)


@dataclass(frozen=True, slots=True)
class Face:
    """What the model was not trained for is None, or absent from its dictionary."""

    id: int  # the same person keeps it through a video
    box: tuple[float, float, float, float]  # x, y, width and height in the upright picture
    valence: float | None
    arousal: float | None
    expression: str | None  # the most probable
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
        def known(names: tuple[str, ...], task: slice) -> dict[str, float]:
            pairs = zip(names, outputs[task].tolist(), strict=True)
            return {name: value for name, value in pairs if not math.isnan(value)}

        va, aus = known(OUTPUT_NAMES[VA], VA), known(AUS, AU)
        expressions = known(EXPRESSIONS, EXPRESSION)
        expression = max(expressions, key=expressions.__getitem__, default=None)
        active = tuple(au for au, on in zip(AUS, outputs[AU] > limits, strict=True) if on)
        return cls(
            id, box, va.get("valence"), va.get("arousal"), expression, expressions, aus, active
        )

    def outputs(self) -> list[float | None]:
        """All 22, in the CSV file's order."""
        return [
            self.valence,
            self.arousal,
            *map(self.expressions.get, EXPRESSIONS),
            *map(self.aus.get, AUS),
        ]


@dataclass(frozen=True, slots=True)
class Frame:
    source: str  # the file; empty for an array
    index: int
    time: float | None  # seconds from the video's start; None for a photo or a crop
    faces: tuple[Face, ...]


def csv_rows(frame: Frame) -> Iterator[list[object]]:
    """One for each face, or one with empty predictions for a frame that has none."""
    start: list[object] = [frame.source, frame.index, _decimal(frame.time)]
    for face in frame.faces:
        valence, arousal, *probabilities = map(_decimal, face.outputs())
        box = (f"{side:.1f}" for side in face.box)
        yield [*start, face.id, *box, valence, arousal, face.expression or "", *probabilities]
    if not frame.faces:
        yield start + [""] * (len(COLUMNS) - len(start))


@contextmanager
def csv_file(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Rows reach the file as they are written, so that even a kill keeps those already made."""

    def add(frame: Frame) -> None:
        for row in csv_rows(frame):
            write_row(file, row)

    with path.open("a", 1, encoding="utf-8", errors="backslashreplace", newline="") as file:
        write_row(file, COLUMNS)
        yield add


def _decimal(number: float | None) -> str:
    return "" if number is None else f"{number:.6f}"


def _has_our_header(path: Path) -> bool:
    """One to which a user has added columns holds their work too."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(1000).strip() == ",".join(COLUMNS)


TABLE = Kind("a table of predictions", _has_our_header)
