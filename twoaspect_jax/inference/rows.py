"""Predictions for the rows of an annotation file or a test list."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from twoaspect_jax.data.annotations import Rows
from twoaspect_jax.data.timeline import Timeline, frame_gaps, video_starts
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.labels import LabelSet
from twoaspect_jax.prefetch import prefetch
from twoaspect_jax.progress import progress_bar
from twoaspect_jax.scoring.metrics import full_score
from twoaspect_jax.scoring.thresholds import decide, translate

Reader = Callable[[np.ndarray], np.ndarray]


class FaceSource(Protocol):
    @property
    def rows(self) -> Rows: ...

    def faces(self, chosen: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class RowResults:
    """What a model says of each row, in the file's order, repeats included. NaN is untrained."""

    rows: Rows
    label_set: LabelSet  # the model's, which need not be the rows'
    outputs: np.ndarray  # [rows, outputs]
    unsmoothed: np.ndarray
    thresholds: np.ndarray  # [rows, AUs]

    @property
    def predictions(self) -> np.ndarray:
        """[rows, labels]: valence, arousal, the expression's index, and each AU as 0 or 1."""
        return decide(self.outputs, self.thresholds, self.label_set)

    def scores(self) -> dict[str, Any]:
        rows = self.rows
        predictions = translate(self.predictions, self.label_set, rows.label_set)
        return full_score(rows.labels, predictions, rows.videos, rows.label_set)


def predict_rows(
    predictor: Predictor,
    split: FaceSource,
    distribute: Callable[..., np.ndarray] = operator.call,
    show_progress: bool = True,
    read: Reader | None = None,
) -> RowResults:
    """Each distinct image is predicted once, by `distribute(work, indices)`.

    `read` gives rows' feature maps, to predict from in place of their faces.
    """
    timeline = Timeline.of(split.rows)
    work = partial(_logits, predictor, read or split.faces, show_progress)
    logits = distribute(work, timeline.source)
    gaps, starts = frame_gaps(timeline.rows.frames), video_starts(timeline.rows)
    return RowResults(
        split.rows,
        predictor.label_set,
        outputs=predictor.outputs(predictor.smooth(logits, gaps, starts))[timeline.index],
        unsmoothed=predictor.outputs(logits)[timeline.index],
        thresholds=predictor.thresholds_for(split.rows.videos),
    )


def _logits(
    predictor: Predictor, read: Reader, show_progress: bool, chosen: np.ndarray
) -> np.ndarray:
    size, logits = predictor.batch_size, predictor.empty_logits(len(chosen))
    firsts = range(0, len(chosen), size)
    faces = prefetch(read, (chosen[first : first + size] for first in firsts))
    options: Any = {"total": len(chosen), "leave": False, "disable": not show_progress}
    with progress_bar("Predicting", "frames", **options) as bar:
        for first, batch in zip(firsts, predictor.stream_logits(faces), strict=True):
            logits[first : first + size] = batch
            bar.update(len(batch))
    return logits
