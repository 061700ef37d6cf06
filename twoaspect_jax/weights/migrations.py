"""Brings format 1's descriptions of a model up to date. docs/formats.md has the differences."""

from typing import Any

from twoaspect_jax.labels import LABEL_NAMES
from twoaspect_jax.model.network import Weights

Description = dict[str, Any]


def is_format_1(description: Description) -> bool:
    return description.get("format_version") == 1


def migrate_model_folder(description: Description) -> Description:
    """Nothing in it tells which outputs were trained."""
    return description | {"precision": "auto", "trained": list(LABEL_NAMES)}


def migrate_checkpoint(
    record: Description, settings: dict[str, Any], training: Weights
) -> Description:
    """Adam's second moment is zero for an output that no label has ever moved."""
    moved = [
        *training["adam/nu/classifiers/va/bias"],
        training["adam/nu/classifiers/expression/bias"].max(),
        *training["adam/nu/classifiers/au_bias"],
    ]
    may_inherit = settings["model.weights"] not in ("default", "none")
    trained = [name for name, nu in zip(LABEL_NAMES, moved, strict=True) if nu or may_inherit]
    return record | {"precision": settings["train.precision"], "trained": trained}
