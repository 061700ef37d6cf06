"""Scores a model on every validation row, with the rows shared among the hosts."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from twoaspect_jax.data.dataset import PreparedSplit
from twoaspect_jax.data.timeline import Timeline
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.predictor import NotFinite, Predictor
from twoaspect_jax.inference.rows import frame_logits, row_outputs
from twoaspect_jax.scoring.metrics import full_score
from twoaspect_jax.scoring.thresholds import Thresholds, decide
from twoaspect_jax.training import hosts
from twoaspect_jax.weights.saved import SavedModel


def validate(
    model: SavedModel, split: PreparedSplit, config: ConfigDict
) -> tuple[SavedModel, dict[str, Any]]:
    """Gives the model with its thresholds, and its scores."""
    rows, timeline = split.rows, Timeline.of(split.rows)
    predictor = Predictor([model], config.eval.batch_size)
    images = len(timeline.source)
    share = frame_logits(
        predictor, split, timeline.source[hosts.my_share(images)], hosts.is_leader()
    )
    try:
        outputs = row_outputs(predictor, timeline, hosts.join_shares(share, images))
    except NotFinite:
        raise UserError(
            "The model's outputs are no longer finite. Earlier checkpoints are kept; start a run "
            "with a lower train.learning_rate, or with train.precision=float32."
        ) from None
    if config.eval.tune_thresholds:
        model = dataclasses.replace(model, thresholds=Thresholds.tune(rows, outputs))
    predictions = decide(outputs, model.thresholds.for_videos(rows.videos))
    return model, full_score(rows.labels, predictions, rows.videos)
