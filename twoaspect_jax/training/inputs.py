"""The rows that a config trains and validates on, and the batches made of them."""

import hashlib
from collections.abc import Generator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Sharding
from ml_collections import ConfigDict

from twoaspect_jax.data.annotations import Rows, read_rows
from twoaspect_jax.data.clips import ClipSampler
from twoaspect_jax.data.dataset import PreparedSplit, prepare
from twoaspect_jax.data.drawn import drawn_folder
from twoaspect_jax.data.folder import LAYOUT, Split, annotation_file, open_split, videos_in_both
from twoaspect_jax.data.folds import video_folds
from twoaspect_jax.data.timeline import time_order
from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.labels import LABEL_NAMES, LABEL_TASKS, name_labels
from twoaspect_jax.prefetch import prefetch
from twoaspect_jax.training import hosts
from twoaspect_jax.training.step import Batch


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
        mend = "lower data.folds" if data.folds else "add rows with labels"
        raise UserError(f"{split.rows.path} has no labelled row to validate on; {mend}.")
    return split


def load_data(data: ConfigDict) -> tuple[PreparedSplit, PreparedSplit]:
    """Training and validation rows. Every fault in the files is found before training starts."""
    training, validation = source_split(data, "training"), validation_split(data)
    _check_splits_apart(training.rows, validation.rows, data)
    held_out = np.isin(training.rows.lines, validation.rows.lines if data.folds else [])
    usable = _usable(training.rows, ~held_out, data)
    prepared = prepare(training)
    return prepared[usable], prepared[held_out] if data.folds else prepare(validation)


def _check_splits_apart(training: Rows, validation: Rows, data: ConfigDict) -> None:
    if data.folds:  # they leave the validation file, if there is one, to score their ensemble
        try:
            validation = read_rows(annotation_file(data_root(data), "validation"))
        except UserError:
            return
    if problems := videos_in_both(training, validation):
        raise UserError(abridge(problems))


def labels_learnt(rows: Rows, loss: ConfigDict) -> set[str]:
    """Those that the rows have and the loss counts. A CCC needs two values."""
    counts = (~np.isnan(rows.labels)).sum(axis=0)
    return {
        name
        for name, task, count in zip(LABEL_NAMES, LABEL_TASKS, counts, strict=True)
        if loss[task] and count >= (2 if task == "va" else 1)
    }


def check_can_score(validation: Rows, trained: Sequence[str]) -> None:
    if np.isnan(validation.labels[:, np.isin(LABEL_NAMES, trained)]).all():
        raise UserError(
            f"The validation rows in {validation.path} have no label that this run trains "
            f"({name_labels(trained)}), so no epoch could be scored; label the same tasks "
            "in both splits, and give them a loss weight above 0."
        )


def _usable(rows: Rows, chosen: np.ndarray, data: ConfigDict) -> np.ndarray:
    def require(usable: np.ndarray, reason: str) -> np.ndarray:
        if not usable.any():
            lines = f"lines {rows.lines.min()} to {rows.lines.max()}"
            raise UserError(f"{rows.path}, {lines}: no row is usable, as {reason}.")
        return usable

    labelled = ~np.isnan(rows.labels).all(axis=1)
    chosen = require(chosen & labelled, "none has a label; add labels for at least one task")
    if not data.keep_partial_labels:
        mend = "add --config.data.keep_partial_labels=True"
        chosen = require(chosen & rows.complete, f"none has all three tasks' labels; {mend}")
    videos = np.unique(rows.videos, return_inverse=True)[1]
    long_enough = np.bincount(videos, chosen)[videos] >= data.min_video_rows
    mend = "lower --config.data.min_video_rows"
    return require(chosen & long_enough, f"no video has {data.min_video_rows} such rows; {mend}")


def digest(*splits: PreparedSplit) -> str:
    """Of the rows and their labels, wherever the files lie and however they were saved."""
    total = hashlib.sha256()
    for split in splits:
        order = time_order(split.rows)
        total.update("\n".join(split.rows.keys[order]).encode())
        total.update((np.nan_to_num(split.rows.labels[order], nan=-5) + 0.0).tobytes())  # no -0
    return total.hexdigest()[:16]


def check_same_on_every_host(data_digest: str) -> None:
    others = [host for host, found in hosts.gather(data_digest).items() if found != data_digest]
    if others:
        raise UserError(
            f"The rows or labels in data.root differ between {hosts.name()} and {others[0]}; "
            "give every host the same copy."
        )


def batches(
    split: PreparedSplit, sampler: ClipSampler, steps: range, sharding: Sharding
) -> Generator[Batch, None, None]:
    """Decoded ahead and already on the devices. Each host reads only its share of the frames."""
    mine = hosts.my_share(sampler.batch_size)

    def load(step: int) -> Batch:
        rows, *timeline = (column[mine] for column in sampler.batch(step))
        share = Batch(split.faces(rows), split.rows.labels[rows].astype(np.float32), *timeline)
        return jax.make_array_from_process_local_data(sharding, share)

    return prefetch(load, steps)
