"""The one reader of annotation, prediction and test-list files."""

import csv
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import numpy as np

from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.labels import AU_NUMBERS, EXPRESSIONS, LABEL_NAMES

ANNOTATION_FILES = {  # the name since ABAW4, then ABAW3's
    "training": ("training_set_annotations.txt", "train_set.txt"),
    "validation": ("validation_set_annotations.txt", "validation_set.txt"),
}
HEADER = "image,valence,arousal,expression,aus"
MISSING = (-5, -5, *[-1] * (len(LABEL_NAMES) - 2))  # what a file holds in place of each label
IMAGE_NAME = re.compile(r"(?P<video>.+)/(?P<prefix>[^/]*?)(?P<frame>[0-9]{1,15})(?P<suffix>\.\w+)")
IMAGE_FIELD = re.compile(r".*[/\\].*[0-9]\.[A-Za-z]\w*")
INDEX_FIELD = re.compile(r"[0-9]*|index|unnamed: ?[0-9]+", re.IGNORECASE)  # as pandas adds one
DELIMITERS, SAMPLED_LINES = ",;\t", 50
EXPRESSION_IDS = frozenset(range(len(EXPRESSIONS)))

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
    labels: np.ndarray  # [rows, 15], NaN where missing

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        columns = self.lines, self.images, self.videos, self.frames, self.labels
        return Rows(self.path, *(column[chosen] for column in columns))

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


def read_rows(path: Path, kind: Kind = "labels") -> Rows:
    rows, problems = survey_rows(path, kind)
    if problems:
        raise UserError(abridge(problems))
    return rows


def survey_rows(path: Path, kind: Kind = "labels") -> tuple[Rows, list[str]]:
    """The readable rows, and a message for each of the others."""
    lines, frames, labels = array("q"), array("q"), array("d")
    images: list[str] = []
    videos: list[str] = []
    names: dict[str, str] = {}  # one string for each video, not for each row
    problems = []
    for line, fields in _below_title(_records(path)):
        try:
            if _is_header(fields):
                _check_header(fields, kind)
                continue
            name = _parse_image(fields[0])
            labels.extend([math.nan] * len(MISSING) if kind == "list" else _parse(fields[1:], kind))
        except ValueError as error:
            problems.append(f"{path}, line {line}: {error}")
            continue
        lines.append(line)
        images.append(name.string)
        videos.append(names.setdefault(name["video"], name["video"]))
        frames.append(int(name["frame"]))
    if not images and not problems:
        problems.append(f"{path} has no rows; add one for each image, below the header {HEADER}.")
    columns = np.array(lines), np.array(images, object), np.array(videos, object), np.array(frames)
    return Rows(path, *columns, np.array(labels).reshape(-1, len(MISSING))), problems


def format_row(image: str, labels: np.ndarray) -> list[str]:
    values = np.where(np.isnan(labels), MISSING, labels)
    return [image, *(f"{value:.6f}".rstrip("0").rstrip(".") for value in values)]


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
        if IMAGE_FIELD.fullmatch(fields[0]) or len(fields) > len(MISSING):
            break
    return chain(top, records)


def _is_header(fields: list[str]) -> bool:
    if "/" in fields[0] or "\\" in fields[0]:
        return False
    names = [field.lower() for field in fields]
    return names[0].startswith("image") or "valence" in names or _only_numbers_columns(fields)


def _only_numbers_columns(fields: list[str]) -> bool:
    """As pandas does for a table without names."""
    return [field for field in fields if field] == [str(n) for n in range(len(MISSING) + 1)]


def _check_header(fields: list[str], kind: Kind) -> None:
    """Columns are read by position, so a header that names another order is an error."""
    names = [field.lower() for field in fields]
    aus = tuple(int(number) for number in re.findall(r"\d+", " ".join(names[4:])))
    in_order = all(map(str.startswith, names[1:], ("val", "aro", "exp"))) and (
        aus in ((), AU_NUMBERS, tuple(range(12)), tuple(range(1, 13)))
    )
    if kind != "list" and not in_order and not _only_numbers_columns(fields):
        raise ValueError(f"the columns must be, in this order: image, {', '.join(LABEL_NAMES)}.")


def _parse_image(text: str) -> re.Match[str]:
    parts = text.replace("\\", "/").split("/")
    if ".." in parts or re.match(r"[/\\]|[A-Za-z]:", text):
        raise ValueError(f"{text!r} leaves the data folder; write it as video/00008.jpg.")
    name = IMAGE_NAME.fullmatch("/".join(part for part in parts if part not in ("", ".")))
    if not name or not text.isprintable():
        raise ValueError(f"{text[:80]!r} is not an image name; write it as video/00008.jpg.")
    return name


def _parse(fields: list[str], kind: Kind) -> list[float]:
    if len(fields) != len(MISSING):
        raise ValueError(
            f"{len(fields) + 1} fields; a row has 16: image, valence, arousal, expression, 12 AUs."
        )
    values = []
    for column, text in enumerate(fields):
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if column < 2:
            valid, wanted = -1 <= value <= 1, "a number from -1 to 1"
        elif column == 2:
            valid, wanted = value in EXPRESSION_IDS, "a whole number from 0 to 7"
        elif kind == "predictions":
            valid, wanted = 0 <= value <= 1, "0, 1 or a probability"
        else:
            valid, wanted = value in (0, 1), "0 or 1"
        if not valid and value != MISSING[column]:
            raise ValueError(
                f"{LABEL_NAMES[column]} is {text[:40]!r}; "
                f"use {wanted}, or {MISSING[column]} where it is missing."
            )
        values.append(value if valid else math.nan)
    return values
