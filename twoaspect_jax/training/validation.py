"""Scores a model on every validation row, with the rows sharded over the hosts."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from twoaspect_jax.data.annotations import Rows
from twoaspect_jax.data.dataset import PreparedSplit
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.predictor import NotFinite, Predictor
from twoaspect_jax.inference.rows import Reader, predict_rows
from twoaspect_jax.scoring.thresholds import Thresholds
from twoaspect_jax.training import hosts
from twoaspect_jax.weights.saved import SavedModel


def validate(
    model: SavedModel, split: PreparedSplit, config: ConfigDict, read: Reader | None = None
) -> tuple[SavedModel, dict[str, Any]]:
    """Gives the model with its thresholds, and its scores."""
    predictor = Predictor([model], config.eval.batch_size)
    try:
        results = predict_rows(predictor, split, hosts.map_shards, hosts.is_leader(), read)
    except NotFinite:
        raise UserError(
            "The model's outputs are no longer finite. Earlier checkpoints are kept; start a run "
            "with a lower train.learning_rate, or with train.precision=float32."
        ) from None
    if config.eval.tune_thresholds:
        tuned = Thresholds.tune(split.rows, results.outputs)
        model = dataclasses.replace(model, thresholds=tuned)
        results = dataclasses.replace(results, thresholds=tuned.for_videos(split.rows.videos))
    return model, results.scores()


def labels_learnt(rows: Rows, tasks: Collection[str]) -> set[str]:
    """Those of these tasks that the rows have. A CCC needs two values."""
    counts = (~np.isnan(rows.labels)).sum(axis=0)
    return {
        label
        for (label, task), count in zip(rows.label_set.label_tasks.items(), counts, strict=True)
        if task in tasks and count >= (2 if task == "va" else 1)
    }


def check_can_score(validation: Rows, trained: Sequence[str]) -> None:
    label_set = validation.label_set
    if np.isnan(validation.labels[:, np.isin(label_set.label_names, trained)]).all():
        raise UserError(
            f"The validation rows in {validation.path} have no label that this run trains "
            f"({label_set.in_words(trained)}), so no epoch could be scored. Label the same tasks "
            "in both splits, and give them a loss weight above 0. A loss.function must name its "
            f"terms after the tasks that they train: {', '.join(label_set.tasks)}."
        )
