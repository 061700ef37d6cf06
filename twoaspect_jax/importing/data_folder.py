"""Writes labelled faces as a data folder, whole or not at all, and says what became of the rest."""

import dataclasses
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from twoaspect_jax.data.annotations import (
    ANNOTATION_FILES,
    LABEL_SET_FILE,
    format_header,
    format_row,
)
from twoaspect_jax.data.folder import IMAGE_FOLDER
from twoaspect_jax.errors import UserError, some_of
from twoaspect_jax.importing.faces import LabelledFace, labelled_faces, merge_labels
from twoaspect_jax.importing.labelled import Labelled, LeftOut
from twoaspect_jax.importing.splitting import Take, choose_validation, people_of
from twoaspect_jax.inference.watching import Watcher
from twoaspect_jax.labels import LabelSet
from twoaspect_jax.progress import progress_bar
from twoaspect_jax.reports.tables import text_table
from twoaspect_jax.spreadsheets import as_text, write_row

SOURCES, LEFT_OUT = "sources.csv", "left_out.csv"


def check_free(out: Path, inputs: Sequence[Path]) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not empty; name a new folder, so that nothing is overwritten.")
    for source in inputs:
        if out.resolve().is_relative_to(source.resolve()):
            raise UserError(f"{out} is inside the input {source}; name a folder outside it.")


def write_data_folder(
    labelled: Labelled, out: Path, watcher: Callable[[], Watcher], fps: float, share: float
) -> str:
    """Gives a report."""
    label_set, left_out, target = labelled.label_set, labelled.left_out, out.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as scratch:
        draft, takes = Path(scratch, "data"), list[Take]()
        for clip, spans in progress_bar("Finding faces", "files", list(labelled.spans.items())):
            faces = labelled_faces(clip, spans, watcher(), fps, left_out)
            takes += _write_takes(clip.files[0], faces, draft / IMAGE_FOLDER, len(takes), left_out)
        if not takes:
            raise UserError("\n".join(["No labelled face is left.", *_reasons(left_out)]))

        people = people_of(takes)
        counts = np.zeros((people.max() + 1, len(label_set.expressions) + 1), int)
        np.add.at(counts, people, [_count(take, label_set) for take in takes])
        held_out = choose_validation(counts, share)
        if not held_out.any():
            raise UserError("\n".join([_why_no_split(counts), *_reasons(left_out)]))
        _write_tables(draft, takes, people, held_out, label_set)
        _write_csv(draft / LEFT_OUT, [LeftOut._fields, *left_out])
        target.mkdir(exist_ok=True)  # it may be the current folder, which cannot be replaced
        for entry in sorted(draft.iterdir(), key=lambda entry: entry.suffix == ".txt"):
            entry.rename(target / entry.name)
    return _report(out, label_set, counts, held_out, takes, left_out)


def _write_takes(
    source: Path, faces: list[LabelledFace], root: Path, number: int, left_out: list[LeftOut]
) -> Iterator[Take]:
    """One for each person: a data folder's video is smoothed as one face."""
    by_person = defaultdict(list)
    for (index, _), same in groupby(sorted(faces, key=_in_frame), _in_frame):
        face, *others = same
        labels = merge_labels([face, *others])
        if labels is None or len({f.span.person.casefold() for f in (face, *others)} - {""}) > 1:
            where = f"frame {index}: {some_of([f.span.origin for f in (face, *others)])}"
            left_out.append(LeftOut(str(source), where, "rows that disagree", 1))
        else:
            by_person[face.span.person, face.track].append((face, labels))
    for count, ((person, _), found) in enumerate(by_person.items(), number + 1):
        folder = f"{count:05d}-{re.sub(r'[^A-Za-z0-9]+', '_', source.stem)[:40]}"
        (root / folder).mkdir(parents=True)
        images, tick = [], -1
        for face, _ in found:
            tick = max(round(face.clock), tick + 1)  # a data folder counts 30 frames a second
            images.append(f"{folder}/{tick:05d}.jpg")
            (root / images[-1]).write_bytes(face.jpeg)
        frames = [(face.index, face.time) for face, _ in found]
        rows = np.array([labels for _, labels in found])
        yield Take(folder, str(source), person, images, frames, rows, found[0][0].jpeg)


def _in_frame(face: LabelledFace) -> tuple[int, int]:
    return face.index, face.track


def _count(take: Take, label_set: LabelSet) -> np.ndarray:
    """Its faces of each class, and last all of them."""
    classes = take.labels[:, label_set.label_slices["expression"]]
    return np.append((classes == range(len(label_set.expressions))).sum(axis=0), len(take.labels))


def _why_no_split(counts: np.ndarray) -> str:
    cause = "Each person is the only one to show some class"
    if len(counts) == 1:
        cause = "All faces are from one video, or seem to be one person's"
    return (
        f"{cause}, so none can be held out for validation. Add others. Or say yourself who, or "
        "which sitting, each is: in a sheet's person column, or with folders as CLASS/PERSON/."
    )


def _write_tables(
    root: Path, takes: list[Take], people: np.ndarray, held_out: np.ndarray, label_set: LabelSet
) -> None:
    lines = {split: [format_header(label_set)] for split in ANNOTATION_FILES}
    sources: list[Sequence[object]] = [("source", "frame", "time", "image", "person", "split")]
    for take, person in zip(takes, people, strict=True):
        split = "validation" if held_out[person] else "training"
        for image, (index, time), labels in zip(take.images, take.frames, take.labels, strict=True):
            lines[split].append(",".join(format_row(image, labels, label_set)))
            seconds = "" if time is None else f"{time:.3f}"
            sources.append((take.source, index, seconds, image, take.person or person, split))
    for split, rows in lines.items():
        (root / ANNOTATION_FILES[split][0]).write_text("\n".join(rows) + "\n", encoding="utf-8")
    described = json.dumps(dataclasses.asdict(label_set), indent=2, ensure_ascii=False)
    (root / LABEL_SET_FILE).write_text(described + "\n", encoding="utf-8")
    _write_csv(root / SOURCES, sources)


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for source, *rest in rows:
            write_row(file, [source, *map(as_text, rest)])


def _reasons(left_out: list[LeftOut]) -> list[str]:
    by_reason = defaultdict(list)
    for entry in left_out:
        by_reason[entry.reason].append(entry)
    lines = []
    for reason, entries in by_reason.items():
        frames = sum(entry.frames for entry in entries)
        places = [f"{e.source} ({e.where})".strip() if e.where else e.source for e in entries]
        count = f"{frames:,} picture{'s' * (frames > 1)}, in " if frames else ""
        lines.append(f"Left out ({reason}): {count}{some_of(places)}")
    return lines


def _report(
    out: Path,
    label_set: LabelSet,
    counts: np.ndarray,
    held_out: np.ndarray,
    takes: list[Take],
    left_out: list[LeftOut],
) -> str:
    splits = counts[~held_out], counts[held_out]
    rows = [["", "Training", "Validation"], ["People", *(f"{len(split):,}" for split in splits)]]
    for column, name in enumerate([*label_set.expressions, "All faces"]):
        rows.append([name, *(f"{split[:, column].sum():,}" for split in splits)])
    lines = [text_table(rows), "", *_reasons(left_out)]
    if left_out:
        lines.append(f"{out / LEFT_OUT} lists them all.")
    if not all(take.person for take in takes):
        lines.append(
            f"People were told apart by their files and their looks; check {out / SOURCES}. To be "
            "sure, name them: in a sheet's person column, or with folders as CLASS/PERSON/."
        )
    return "\n".join(
        [*lines, f"Wrote {out}. Next: twoaspect train --config=small --config.data.root={out}"]
    )
