"""What a data folder holds, and everything that is wrong with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twoaspect_jax.data.annotations import ANNOTATION_FILES, Rows, survey_rows
from twoaspect_jax.data.folder import (
    annotation_file,
    image_folders,
    locate_images,
    missing_images,
    videos_in_both,
)
from twoaspect_jax.data.images import read_image
from twoaspect_jax.errors import UserError
from twoaspect_jax.progress import progress_bar

WITH_TASK = {"va": "with valence and arousal", "expression": "with an expression", "au": "with AUs"}


def survey(root: Path, more_folders: Sequence[Path] = ()) -> dict[str, Any]:
    """Counts by split under "splits", and a message for each fault under "problems"."""
    splits, problems, read = {}, [], []
    for name in ANNOTATION_FILES:
        try:
            rows, bad_rows = survey_rows(annotation_file(root, name))
        except UserError as error:
            problems.append(str(error))
            continue
        paths = locate_images(rows, [*more_folders, *image_folders(root)])
        missing, unreadable = missing_images(rows, paths), _unreadable_images(rows, paths)
        problems += bad_rows + missing + unreadable
        read.append(rows)
        splits[name] = _counts(rows) | {
            "unreadable rows": len(bad_rows),
            "missing images": len(missing),
            "unreadable images": len(unreadable),
        }
    if len(read) == len(ANNOTATION_FILES):
        problems += videos_in_both(*read)
    return {"splits": splits, "problems": list(dict.fromkeys(problems))}


def _counts(rows: Rows) -> dict[str, int]:
    counts = {
        "rows": len(rows),
        "videos": len(set(rows.videos)),
        "repeated rows": len(rows) - len(set(rows.keys)),
        "with every label": rows.complete.sum(),
    }
    for task in rows.label_set.tasks:
        labels = rows.labels_of(task)
        counts[WITH_TASK[task]] = (~np.isnan(labels)).any(axis=1).sum()
        for index, name in enumerate(rows.label_set.names_of(task) if task != "va" else ()):
            occurs = labels == index if task == "expression" else labels[:, index] == 1
            counts[name if name not in counts else f"{name} ({task})"] = occurs.sum()
    return {name: int(count) for name, count in counts.items()}


def _unreadable_images(rows: Rows, paths: np.ndarray) -> list[str]:
    problems = []
    for row in progress_bar(rows.path.name, "images", np.flatnonzero(paths != ""), leave=False):
        try:
            read_image(Path(paths[row]))
        except UserError as error:
            problems.append(f"{rows.place(row)}: {error}")
    return problems
