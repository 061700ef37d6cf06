"""The rows that a config's `data` settings choose for training and for validation."""

import hashlib
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from twoaspect_jax.data.annotations import Rows, read_rows
from twoaspect_jax.data.dataset import PreparedSplit, prepare
from twoaspect_jax.data.drawn import drawn_folder
from twoaspect_jax.data.folder import LAYOUT, Split, annotation_file, open_split, videos_in_both
from twoaspect_jax.data.folds import video_folds
from twoaspect_jax.data.timeline import time_order
from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.labels import CHALLENGE


def data_root(data: ConfigDict) -> Path:
    if data.root:
        return Path(data.root).expanduser()
    if data.drawn_people:
        return drawn_folder(data.drawn_people)
    raise UserError(
        "This config trains on s-Aff-Wild2, which is not included. The ABAW challenge's organisers "
        "give it out under an agreement: register for its multi-task learning track.\n"
        f"Then add --config.data.root=DATA, where DATA holds {LAYOUT}.\n"
        "--config=demo runs without any data."
    )


def source_split(data: ConfigDict, name: str) -> Split:
    folders = [Path(folder).expanduser() for folder in data.image_folders.split(",") if folder]
    return open_split(data_root(data), name, folders, data.skip_missing_images)


def validation_split(data: ConfigDict) -> Split:
    """The validation file's rows or, with folds, the training rows that are held out."""
    split = source_split(data, "training" if data.folds else "validation")
    if data.folds:
        split = split[video_folds(split.rows.videos, data.folds) == data.fold]
    if np.isnan(split.rows.labels).all():
        hint = "lower data.folds" if data.folds else "add rows with labels"
        raise UserError(f"{split.rows.path} has no labelled row to validate on; {hint}.")
    return split


def load_data(data: ConfigDict) -> tuple[PreparedSplit, PreparedSplit]:
    """Training and validation rows. Every fault in the files is found before training starts."""
    training, validation = source_split(data, "training"), validation_split(data)
    _check_splits_apart(training.rows, validation.rows, data)
    held_out = np.isin(training.rows.lines, validation.rows.lines if data.folds else [])
    usable = _usable(training.rows, ~held_out, data)
    prepared = prepare(training)
    if data.folds:
        return prepared[usable], prepared[held_out]
    return prepared[usable], prepare(validation)


def _check_splits_apart(training: Rows, validation: Rows, data: ConfigDict) -> None:
    if data.folds:  # they leave the validation file, if there is one, to score their ensemble
        try:
            validation = read_rows(annotation_file(data_root(data), "validation"))
        except UserError:
            return
    if problems := videos_in_both(training, validation):
        raise UserError(abridge(problems))


def _usable(rows: Rows, chosen: np.ndarray, data: ConfigDict) -> np.ndarray:
    def require(usable: np.ndarray, reason: str) -> np.ndarray:
        if not usable.any():
            lines = f"lines {rows.lines.min()} to {rows.lines.max()}"
            raise UserError(f"{rows.path}, {lines}: no row is usable, as {reason}.")
        return usable

    labelled = ~np.isnan(rows.labels).all(axis=1)
    chosen = require(chosen & labelled, "none has a label; add labels for at least one task")
    if not data.keep_partial_labels:
        hint = "add --config.data.keep_partial_labels=True"
        chosen = require(chosen & rows.complete, f"none has every task's labels; {hint}")
    videos = np.unique(rows.videos, return_inverse=True)[1]
    if len(set(rows.keys)) == videos.max() + 1:  # a set of photos
        return chosen
    long_enough = np.bincount(videos, chosen)[videos] >= data.min_video_rows
    hint = "lower --config.data.min_video_rows"
    return require(chosen & long_enough, f"no video has {data.min_video_rows} such rows; {hint}")


def digest(*splits: Rows) -> str:
    """Of the rows and their labels, wherever the files lie and however they were saved."""
    total = hashlib.sha256()
    for rows in splits:
        order = time_order(rows)
        total.update("\n".join(rows.keys[order]).encode())
        total.update((np.nan_to_num(rows.labels[order], nan=-5) + 0.0).tobytes())  # no -0
        if rows.label_set != CHALLENGE:
            names = rows.label_set.label_names + rows.label_set.expressions
            total.update(",".join(names).encode())
    return total.hexdigest()[:16]
