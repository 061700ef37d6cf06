"""Predictions for the rows of an annotation file or a test list."""

from typing import Protocol

import numpy as np
from tqdm import tqdm

from twoaspect_jax.data.folder import Split
from twoaspect_jax.data.timeline import Timeline, frame_gaps, video_starts
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.labels import OUTPUTS
from twoaspect_jax.prefetch import prefetch
from twoaspect_jax.scoring.thresholds import decide


class FaceSource(Protocol):
    def faces(self, chosen: np.ndarray) -> np.ndarray: ...


def frame_logits(
    predictor: Predictor, source: FaceSource, chosen: np.ndarray, show_progress: bool = True
) -> np.ndarray:
    size = predictor.batch_size
    parts = (chosen[first : first + size] for first in range(0, len(chosen), size))
    faces = prefetch(source.faces, parts)
    logits = np.empty((len(chosen), len(predictor.models), OUTPUTS), np.float32)
    with tqdm(
        desc="Predicting", total=len(chosen), unit=" frames", leave=False, disable=not show_progress
    ) as bar:
        for index, batch in enumerate(predictor.stream_logits(faces)):
            logits[index * size : index * size + len(batch)] = batch
            bar.update(len(batch))
    return logits


def row_outputs(predictor: Predictor, timeline: Timeline, logits: np.ndarray) -> np.ndarray:
    """Smooths the timeline's logits, and gives outputs in the file's order, repeats included."""
    smoothed = predictor.smooth(
        logits, frame_gaps(timeline.rows.frames), video_starts(timeline.rows)
    )
    return predictor.outputs(smoothed)[timeline.index]


def predict_rows(predictor: Predictor, split: Split) -> np.ndarray:
    """[rows, 15]: valence, arousal, the expression's id, each AU as 0 or 1; NaN if untrained."""
    timeline = Timeline.of(split.rows)
    outputs = row_outputs(predictor, timeline, frame_logits(predictor, split, timeline.source))
    return decide(outputs, predictor.au_limits(split.rows.videos))
