"""Labels from a sheet: by file, by span of time, or by frame."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from twoaspect_jax.errors import UserError, abridge, some_of
from twoaspect_jax.importing.labelled import WHICH_FACE, Labelled, LeftOut, Span, class_names
from twoaspect_jax.importing.sheets import read_sheet
from twoaspect_jax.inference.media import Clip, find_clips
from twoaspect_jax.labels import VA_NAMES, LabelSet

NO_LABEL = {"", "na", "n/a", "nan", "null", "#n/a", "-", "?"}
TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?((?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d\d?)?) ?s?")
YES_OR_NO = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def read_sheet_labels(sheet: Path, inputs: Sequence[Path]) -> Labelled:
    rows = read_sheet(sheet)
    clips = list(dict.fromkeys(clip for path in inputs for clip in find_clips(path, aligned=False)))
    for _, row in rows:
        row |= {name: "" for name, cell in row.items() if cell.casefold() in NO_LABEL}
    used = list(dict.fromkeys(name for _, row in rows for name in row if row[name]))
    names = class_names(sorted({row["label"] for _, row in rows if row.get("label")}))
    try:
        label_set = LabelSet(
            tuple(sorted(set(names.values()), key=str.casefold)),
            tuple(name for name in used if name.startswith("AU")),
            valence_arousal=any(name in used for name in VA_NAMES),
        )
    except UserError as error:
        raise UserError(f"{sheet}: {error}") from None

    files = _by_name(clips)
    labelled, problems = Labelled(label_set, defaultdict(list)), []
    for line, row in rows:
        try:
            span = _span(row, f"line {line}", label_set, names)
            clip = _clip(row, clips, files)
        except ValueError as error:
            problems.append(f"{sheet}, line {line}: {error}")
            continue
        if clip is None or all(map(math.isnan, span.labels)):
            reason = "no label" if clip else "not among the inputs"
            labelled.left_out.append(LeftOut(row.get("file", ""), span.origin, reason))
        else:
            labelled.spans[clip].append(span)
    if problems:
        raise UserError(abridge(problems))
    unlabelled = (str(clip.files[0]) for clip in clips if clip not in labelled.spans)
    labelled.left_out += [LeftOut(name, "", "not labelled in the sheet") for name in unlabelled]
    labelled.spans = {clip: labelled.spans[clip] for clip in clips if clip in labelled.spans}
    return labelled


def _parts(name: str) -> tuple[str, ...]:
    """A Mac spells accents in file names another way, and it and Windows ignore case."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return tuple(part for part in re.split(r"[/\\]", plain) if part not in ("", "."))


def _by_name(clips: list[Clip]) -> dict[tuple[str, ...], list[Clip]]:
    """By every ending of their paths, with the suffix and without."""
    files = defaultdict(list)
    for clip in clips:
        for path in (clip.files[0].absolute(), clip.files[0].absolute().with_suffix("")):
            parts = _parts(str(path))
            for first in range(len(parts)):
                files[parts[first:]].append(clip)
    return dict(files)


def _clip(
    row: dict[str, str], clips: list[Clip], files: dict[tuple[str, ...], list[Clip]]
) -> Clip | None:
    if not row.get("file"):
        if len(clips) > 1:
            raise ValueError("it names no file; fill in a column called file in every row.")
        return clips[0]
    parts = _parts(row["file"])
    # A whole path may be from another machine.
    firsts = range(len(parts) if re.match(r"[/\\]|\w:", row["file"]) else 1)
    found = next((files[parts[first:]] for first in firsts if parts[first:] in files), [])
    if len(found) > 1:
        both = some_of([clip.files[0] for clip in found])
        raise ValueError(f"{row['file']} could be {both}; write its folder and its ending too.")
    return found[0] if found else None


def _span(row: dict[str, str], origin: str, label_set: LabelSet, names: dict[str, str]) -> Span:
    labels = []
    for name, task in label_set.label_tasks.items():
        text = row.get("label" if task == "expression" else name, "")
        if task == "expression" and text:
            labels.append(float(label_set.expressions.index(names[text])))
        else:
            labels.append(_label(name, task, text) if text else math.nan)
    if (face := row.get("face", "").casefold()) not in ("", *WHICH_FACE):
        raise ValueError(f"face is {face!r}; use {', '.join(WHICH_FACE)}, or leave it empty.")
    return Span(tuple(labels), origin, *_extent(row), row.get("person", ""), face)


def _label(name: str, task: str, text: str) -> float:
    try:
        value = float(YES_OR_NO.get(text.casefold(), text).replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        value = math.nan
    if not (-1 <= value <= 1 if task == "va" else value in (0, 1)):
        allowed = "a number from -1 to 1" if task == "va" else "0 or 1"
        raise ValueError(f"{name} is {text[:40]!r}; use {allowed}, or leave it empty.")
    return value


def _extent(row: dict[str, str]) -> tuple[float, float, bool]:
    """Frames count from 0, as `predict` counts them, and the last one is included."""
    given = [
        name for name in ("start", "end", "frame", "start_frame", "end_frame") if row.get(name)
    ]
    if given == ["start", "end"]:
        start, end, in_frames = _seconds(row, "start"), _seconds(row, "end"), False
    elif given in (["frame"], ["start_frame", "end_frame"]):
        start, end, in_frames = _frame(row, given[0]), _frame(row, given[-1]) + 1, True
    elif given or row.get("time"):
        raise ValueError(
            f"it gives {' and '.join(given) or 'one time'}; give start and end, or frame, or "
            "start_frame and end_frame."
        )
    else:
        return 0, math.inf, False
    if end <= start:
        raise ValueError("it ends before it has begun.")
    return start, end, in_frames


def _seconds(row: dict[str, str], name: str) -> float:
    if not (match := TIME.fullmatch(row[name])):
        raise ValueError(
            f"{name} is {row[name][:40]!r}; write seconds, as 90.5, or a time, as 0:01:30.5."
        )
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def _frame(row: dict[str, str], name: str) -> float:
    if not re.fullmatch(r"[0-9]+([.,]0{0,2})?", row[name]):
        raise ValueError(f"{name} is {row[name][:40]!r}; write a whole number, counted from 0.")
    return float(row[name].replace(",", "."))
