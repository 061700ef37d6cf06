"""The one reader of annotation, prediction and test-list files."""

import csv
import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import numpy as np

from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.labels import CHALLENGE, LabelSet, name_key

ANNOTATION_FILES = {  # the name since ABAW4, then ABAW3's
    "training": ("training_set_annotations.txt", "train_set.txt"),
    "validation": ("validation_set_annotations.txt", "validation_set.txt"),
}
LABEL_SET_FILE = "label_set.json"  # beside them, unless the labels are the challenge's
HEADER = "image,valence,arousal,expression,aus"  # the challenge's
MISSING = {"va": -5, "expression": -1, "au": -1}  # what a file holds in place of a label
IMAGE_NAME = re.compile(r"(?P<video>.+)/(?P<prefix>[^/]*?)(?P<frame>[0-9]{1,15})(?P<suffix>\.\w+)")
IMAGE_FIELD = re.compile(r".*[/\\].*[0-9]\.[A-Za-z]\w*")
INDEX_FIELD = re.compile(r"[0-9]*|index|unnamed: ?[0-9]+", re.IGNORECASE)  # as pandas adds one
DELIMITERS, SAMPLED_LINES = ",;\t", 50
CHALLENGE_FIELDS = 1 + len(CHALLENGE.label_names)

Kind = Literal["labels", "predictions", "list"]
Record = tuple[int, list[str]]  # a line's number and its fields


@dataclass(frozen=True)
class Rows:
    """A file's rows, one array a column."""

    path: Path
    lines: np.ndarray
    images: np.ndarray  # "video/00008.jpg"
    videos: np.ndarray
    frames: np.ndarray
    labels: np.ndarray  # [rows, labels], NaN where missing
    label_set: LabelSet

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        columns = ("lines", "images", "videos", "frames", "labels")
        return replace(self, **{name: getattr(self, name)[chosen] for name in columns})

    def labels_of(self, task: str) -> np.ndarray:
        """[rows, the task's labels], which are none if the label set lacks it."""
        return self.labels[:, self.label_set.label_slices[task]]

    @cached_property
    def keys(self) -> np.ndarray:
        return np.array([image_key(image) for image in self.images], object)

    @property
    def complete(self) -> np.ndarray:
        return ~np.isnan(self.labels).any(axis=1)

    def place(self, row: int | np.integer) -> str:
        return f"{self.path}, line {self.lines[row]}"


def image_key(image: str) -> str:
    """What identifies an image: its name, however its frame number is padded."""
    name = IMAGE_NAME.fullmatch(image)
    return f"{name[1]}/{name[2]}{int(name[3])}{name[4].lower()}" if name else image


def read_label_set(folder: Path) -> LabelSet:
    """The one that the folder declares, or the challenge's."""
    path = folder / LABEL_SET_FILE
    if not path.exists():
        return CHALLENGE
    try:
        return LabelSet.from_json(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it in UTF-8.") from None
    except (RecursionError, ValueError) as error:
        example = '{"expressions": ["Calm", "Tense"]}'
        raise UserError(f"{path} is not JSON ({error}); write it as {example}.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(dict(pairs)) < len(pairs):
        raise UserError("A key is given twice; keep one.")
    return dict(pairs)


def read_rows(path: Path, kind: Kind = "labels", label_set: LabelSet | None = None) -> Rows:
    rows, problems = survey_rows(path, kind, label_set)
    if problems:
        raise UserError(abridge(problems))
    return rows


def survey_rows(
    path: Path, kind: Kind = "labels", label_set: LabelSet | None = None
) -> tuple[Rows, list[str]]:
    """The readable rows, and a message for each other. By default, its folder has the label set."""
    label_set = label_set or read_label_set(path.parent)
    unlabelled = [math.nan] * len(label_set.label_names)
    lines, frames, labels = array("q"), array("q"), array("d")
    images: list[str] = []
    videos: list[str] = []
    names: dict[str, str] = {}  # one string for each video, not for each row
    problems = []
    for line, fields in _below_title(_records(path)):
        try:
            if _is_header(fields):
                if kind != "list":
                    _check_header(fields, label_set)
                continue
            name = _parse_image(fields[0])
            labels.extend(unlabelled if kind == "list" else _parse(fields[1:], kind, label_set))
        except ValueError as error:
            problems.append(f"{path}, line {line}: {error}")
            continue
        lines.append(line)
        images.append(name.string)
        videos.append(names.setdefault(name["video"], name["video"]))
        frames.append(int(name["frame"]))
    if not images and not problems:
        header = format_header(label_set)
        problems.append(f"{path} has no rows; add one for each image, below the header {header}.")
    rows = Rows(
        path,
        np.array(lines),
        np.array(images, object),
        np.array(videos, object),
        np.array(frames),
        np.array(labels).reshape(-1, len(unlabelled)),
        label_set,
    )
    return rows, problems


def format_header(label_set: LabelSet) -> str:
    return HEADER if label_set == CHALLENGE else ",".join(["image", *label_set.label_names])


def format_row(image: str, labels: np.ndarray, label_set: LabelSet = CHALLENGE) -> list[str]:
    """The challenge numbers its expressions. Others go by name, which no reordering can spoil."""
    fields = [image]
    for task, value in zip(label_set.label_tasks.values(), labels.tolist(), strict=True):
        if math.isnan(value):
            fields.append(str(MISSING[task]))
        elif task == "expression" and label_set != CHALLENGE:
            fields.append(label_set.expressions[int(value)])
        else:
            fields.append(f"{value:.6f}".rstrip("0").rstrip("."))
    return fields


def _records(path: Path) -> Iterator[Record]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            sample = list(islice(file, SAMPLED_LINES))
            delimiter = max(DELIMITERS, key=lambda delimiter: _fit(sample, delimiter))
            yield from _split(chain(sample, file), delimiter)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as CSV in UTF-8.") from None
    except csv.Error as error:
        raise UserError(f"{path}, {error}; look for a stray quote.") from None


def _fit(lines: list[str], delimiter: str) -> tuple[int, int]:
    """How many lines begin with an image's name if split so, and how many fields there are."""
    records = [fields for _, fields in _split(lines, delimiter)]
    named = [fields for fields in records if IMAGE_FIELD.fullmatch(fields[0])]
    return len(named), sum(map(len, named or records))


def _split(lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    """Less blank lines, Excel's sep= line, index columns and trailing empty fields."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            fields = [field.strip() for field in record]
            while fields and not fields[-1]:
                fields.pop()
            first = next((i for i, f in enumerate(fields) if not INDEX_FIELD.fullmatch(f)), 0)
            if first and (IMAGE_FIELD.fullmatch(fields[first]) or _is_header(fields[first:])):
                fields = fields[first:]
            if delimiter != ",":  # where a spreadsheet writes 0,25 for 0.25
                fields[1:] = [field.replace(",", ".") for field in fields[1:]]
            if fields and not (reader.line_num == 1 and fields[0].startswith("sep=")):
                yield reader.line_num, fields
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num}: {error}") from None


def _below_title(records: Iterator[Record]) -> Iterator[Record]:
    """Above a header, lines without an image are a title. Without one, they may be bad rows."""
    top: list[Record] = []
    for record in records:
        _, fields = record
        if _is_header(fields):
            top.clear()
        top.append(record)
        if IMAGE_FIELD.fullmatch(fields[0]) or len(fields) >= CHALLENGE_FIELDS:
            break
    return chain(top, records)


def _is_header(fields: list[str]) -> bool:
    if "/" in fields[0] or "\\" in fields[0]:
        return False
    names = [field.lower() for field in fields]
    return names[0].startswith("image") or "valence" in names or _only_numbers_columns(fields)


def _only_numbers_columns(fields: list[str]) -> bool:
    """As pandas does for a table without names."""
    numbers = [field for field in fields if field]
    return len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]


def _check_header(fields: list[str], label_set: LabelSet) -> None:
    """Columns are read by position, so a header that names another order is an error."""
    if _only_numbers_columns(fields) or len(fields) == len(label_set.label_names) + 1 == 2:
        return
    others = [name[:3] for name, task in label_set.label_tasks.items() if task != "au"]
    names = [name_key(field) for field in fields[1:]]
    aus = names[len(others) :]
    aus_in_order = aus in ([], ["aus"], [name_key(au) for au in label_set.action_units])
    if label_set == CHALLENGE:  # its AUs also go by their bare numbers, or are counted
        orders = [[], _numbers_in(label_set.action_units), list(range(12)), list(range(1, 13))]
        aus_in_order = _numbers_in(aus) in orders
    if not aus_in_order or not all(map(str.startswith, names, others)):
        raise ValueError(f"the columns must be, in this order: {_columns(label_set)}")


def _numbers_in(names: Iterable[str]) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", " ".join(names))]


def _columns(label_set: LabelSet) -> str:
    """The end of a message."""
    names = ", ".join(["image", *label_set.label_names])
    if label_set == CHALLENGE:
        return f"{names}. For other labels, add a {LABEL_SET_FILE}."
    return f"{names}, as {LABEL_SET_FILE} declares."


def _parse_image(text: str) -> re.Match[str]:
    parts = text.replace("\\", "/").split("/")
    if ".." in parts or re.match(r"[/\\]|[A-Za-z]:", text):
        raise ValueError(f"{text!r} leaves the data folder; write it as video/00008.jpg.")
    name = IMAGE_NAME.fullmatch("/".join(part for part in parts if part not in ("", ".")))
    if not name or not text.isprintable():
        raise ValueError(f"{text[:80]!r} is not an image name; write it as video/00008.jpg.")
    return name


def _parse(fields: list[str], kind: Kind, label_set: LabelSet) -> list[float]:
    count, classes = len(label_set.label_names), _class_indices(label_set.expressions)
    if len(fields) != count:
        raise ValueError(f"{len(fields) + 1} fields; a row has {count + 1}: {_columns(label_set)}")
    values = []
    for (label, task), text in zip(label_set.label_tasks.items(), fields, strict=True):
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if task == "va":
            valid = -1 <= value <= 1
        elif task == "expression":
            value = classes.get(name_key(text), value)
            valid = 0 <= value < len(classes) and value % 1 == 0
        else:
            valid = 0 <= value <= 1 if kind == "predictions" else value in (0, 1)
        if not valid and value != MISSING[task]:
            raise ValueError(
                f"{label} is {text[:40]!r}; use {_allowed(task, kind, label_set)}, "
                f"or {MISSING[task]} where it is missing."
            )
        values.append(value if valid else math.nan)
    return values


@cache
def _class_indices(expressions: tuple[str, ...]) -> dict[str, int]:
    return {name_key(name): index for index, name in enumerate(expressions)}


def _allowed(task: str, kind: Kind, label_set: LabelSet) -> str:
    if task == "va":
        return "a number from -1 to 1"
    if task == "expression":
        names = label_set.expressions
        return f"a whole number from 0 to {len(names) - 1}, a name ({', '.join(names)})"
    return "0, 1 or a probability" if kind == "predictions" else "0 or 1"
