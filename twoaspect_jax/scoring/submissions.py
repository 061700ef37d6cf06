"""Files of predictions in the challenge's format: writing them, and matching them to labels."""

from collections import Counter
from pathlib import Path

import numpy as np

from twoaspect_jax.data.annotations import (
    ANNOTATION_FILES,
    Rows,
    format_header,
    format_row,
    read_rows,
)
from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.files import whole_or_absent
from twoaspect_jax.labels import CHALLENGE, LabelSet
from twoaspect_jax.outputs import Kind, begins_with_line
from twoaspect_jax.spreadsheets import write_row


def write_submission(
    path: Path, images: np.ndarray, predictions: np.ndarray, label_set: LabelSet = CHALLENGE
) -> None:
    with whole_or_absent(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        file.write(format_header(label_set) + "\n")
        for image, row in zip(images, predictions, strict=True):
            write_row(file, format_row(image, row, label_set), "\n")


def submission_kind(label_set: LabelSet) -> Kind:
    def recognises(path: Path) -> bool:
        """Labels have the same header, but they have gaps or the name of an annotation file."""
        if not begins_with_line(path, format_header(label_set)):
            return False
        if any(path.resolve().name in names for names in ANNOTATION_FILES.values()):
            return False
        try:
            return bool(read_rows(path, "labels", label_set).complete.all())
        except UserError:
            return False

    return Kind("a submission", recognises)


def match_predictions(labels: Rows, predictions: Rows) -> np.ndarray:
    """For each labelled row. An image's repeats take its predictions in turn, or its only one."""
    offered: dict[str, list[int]] = {}
    for row, key in enumerate(predictions.keys):
        offered.setdefault(key, []).append(row)
    wanted = Counter(labels.keys)
    taken: Counter[str] = Counter()
    chosen, problems = [], []
    for row, key in enumerate(labels.keys):
        offers = offered.get(key, [])
        if not offers:
            problems.append(
                f"{labels.place(row)}: {labels.images[row]} has no row in "
                f"{predictions.path}; add one."
            )
        elif len(offers) == wanted[key]:
            chosen.append(offers[taken[key]])
        elif len({predictions.labels[offer].tobytes() for offer in offers}) == 1:
            chosen.append(offers[0])
        elif not taken[key]:
            lines = " and ".join(map(str, predictions.lines[offers]))
            problems.append(
                f"{predictions.path}, lines {lines}: different predictions for "
                f"{labels.images[row]}; keep one."
            )
        taken[key] += 1
    if problems:
        raise UserError(abridge(problems))

    matched = predictions.labels[chosen]
    rows, columns = np.nonzero(np.isnan(matched) & ~np.isnan(labels.labels))
    if len(rows):
        label = labels.label_set.label_names[columns[0]]
        raise UserError(
            f"{predictions.place(chosen[rows[0]])}: {label} is marked as missing,"
            f" but {labels.place(rows[0])} has a label for it; predict a value."
        )
    return matched


def nearest_with_image(rows: Rows, has_image: np.ndarray) -> np.ndarray:
    """For each row, the nearest row of its video that has an image; of two, the earlier."""
    nearest, problems = np.arange(len(rows)), []
    for video in dict.fromkeys(rows.videos[~has_image]):
        members = rows.videos == video
        present, absent = np.flatnonzero(members & has_image), np.flatnonzero(members & ~has_image)
        if not len(present):
            problems.append(
                f"{rows.place(absent[0])}: no listed image of the video {video} was found; "
                "name the folder that holds it with --images."
            )
            continue
        present = present[np.argsort(rows.frames[present], kind="stable")]
        frames: np.ndarray = rows.frames[present]
        midpoints = (frames[:-1] + frames[1:]) / 2
        nearest[absent] = present[np.searchsorted(midpoints, rows.frames[absent])]
    if problems:
        raise UserError(abridge(problems))
    return nearest
