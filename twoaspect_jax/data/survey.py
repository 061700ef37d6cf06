"""What a data folder holds, and everything that is wrong with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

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
from twoaspect_jax.labels import AUS, EXPRESSIONS, LABEL_AU, LABEL_EXPRESSION, LABEL_VA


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
    known = ~np.isnan(rows.labels)
    counts = {
        "rows": len(rows),
        "videos": len(set(rows.videos)),
        "repeated rows": len(rows) - len(set(rows.keys)),
        "with every label": rows.complete.sum(),
        "with valence and arousal": known[:, LABEL_VA].any(axis=1).sum(),
        "with an expression": known[:, LABEL_EXPRESSION].sum(),
        **{
            name: (rows.labels[:, LABEL_EXPRESSION] == i).sum()
            for i, name in enumerate(EXPRESSIONS)
        },
        "with AUs": known[:, LABEL_AU].any(axis=1).sum(),
        **dict(zip(AUS, (rows.labels[:, LABEL_AU] == 1).sum(axis=0), strict=True)),
    }
    return {name: int(count) for name, count in counts.items()}


def _unreadable_images(rows: Rows, paths: np.ndarray) -> list[str]:
    problems = []
    for row in tqdm(np.flatnonzero(paths != ""), rows.path.name, unit=" images", leave=False):
        try:
            read_image(Path(paths[row]))
        except UserError as error:
            problems.append(f"{rows.place(row)}: {error}")
    return problems
