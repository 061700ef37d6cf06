"""Brings format 1's models and train states up to date. docs/formats.md has the differences."""

import re
from typing import Any

import numpy as np

from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.model.assembly import Weights

Description = dict[str, Any]

MIGRATION_ERRORS = (KeyError, TypeError, ValueError, ZeroDivisionError)  # what damage causes

CONV_BLOCK = r"(attention/(?:gather|narrow)|backbone/(?:layers/\d+|Conv2d_\w+|Mixed_\w+/\w+))"
RENAMES = {  # applied in turn
    r"backbone/units/": "backbone/layers/",
    r"/variance$": "/var",
    rf"{CONV_BLOCK}/kernel$": r"\1/conv/kernel",
    rf"{CONV_BLOCK}/norm/": r"\1/bn/",
    r"/kernels/(\d+)$": r"/convs/\1/kernel",
    r"/biases/(\d+)$": r"/convs/\1/bias",
    r"encoders/(kernel|bias)$": r"encoders/fc/\1",
    r"encoders/mix$": "encoders/mix/kernel",
    r"fusion/kernel$": "fusion/project/kernel",
    r"classifiers/au_": "classifiers/au/",
    r"^adam/": "opt_state/adam/",
    r"^statistics/": "batch_stats/",
}
DINOV2_PATCH, DINOV2_HEAD_WIDTH = 14, 64


def is_format_1(description: Description) -> bool:
    return description.get("format_version") == 1


def migrate_model_folder(description: Description, weights: Weights) -> tuple[Description, Weights]:
    """Nothing in it tells which outputs were trained."""
    added = {
        "labels": description["labels"] | {"valence_arousal": True},
        "precision": "auto",
        "trained": list(CHALLENGE.label_names),
    }
    return description | added, _migrate_arrays(weights, description["model"]["heads"])


def migrate_checkpoint(
    record: Description, items: dict[str, Weights], settings: dict[str, Any]
) -> tuple[Description, dict[str, Weights]]:
    record, weights = migrate_model_folder(record, items["model"])
    training = _migrate_arrays(items["training"], record["model"]["heads"])
    training["opt_state/learning_rate/count"] = training["opt_state/adam/count"]

    # Adam's second moment is zero for an output that no label has ever moved.
    va, expression, au = (
        training[f"opt_state/adam/nu/classifiers/{task}/bias"] for task in CHALLENGE.tasks
    )
    moments = zip(CHALLENGE.label_names, [*va, expression.max(), *au], strict=True)
    may_inherit = settings["model.weights"] not in ("default", "none")
    trained = [name for name, moment in moments if moment or may_inherit]
    record |= {"precision": settings["train.precision"], "trained": trained}
    record["drawn"] = not settings["data.root"] and not may_inherit
    return record, {"model": weights, "training": training}


def _migrate_arrays(arrays: Weights, heads: int) -> Weights:
    """Weights, and the optimiser's moments, whose paths end in a weight's."""
    migrated = {}
    for name, array in arrays.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        migrated[name] = _reshaped(name, array, heads)
    return migrated


def _reshaped(name: str, array: np.ndarray, heads: int) -> np.ndarray:
    """Flax's attention has an axis of heads, and DINOv2's patches are a convolution."""
    if name.endswith("backbone/embed/kernel"):
        return array.reshape(DINOV2_PATCH, DINOV2_PATCH, 3, -1)
    by_head = (-1, DINOV2_HEAD_WIDTH) if "backbone/" in name else (heads, -1)
    if re.search(r"attention/(query|key|value)/", name):
        return array.reshape(*array.shape[:-1], *by_head)
    if name.endswith("attention/out/kernel"):
        return array.reshape(*by_head, array.shape[-1])
    return array
