"""CSV rows whose first field is a user's file name, which must stay text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from twoaspect_jax.files import whole_or_absent

FORMULA = re.compile(r"\s*[=+@-]")
OTHER_DELIMITERS = re.compile(r"[;\t\r\n]| [=+@]")


def as_text(value: object) -> object:
    """For a user's text that is no path."""
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def write_table(path: Path, parts: Iterable[Any]) -> None:
    """From pandas tables with the same columns, of which the first may be a user's names."""
    with (
        whole_or_absent(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        for index, part in enumerate(parts):
            text = part.round(6).to_csv(index=False, header=not index)
            for row in csv.reader(io.StringIO(text, newline="")):
                write_row(file, row)


def write_row(file: TextIO, row: Sequence[object], ending: str = "\r\n") -> None:
    name = str(row[0])
    if FORMULA.match(name):
        name = f"./{name}"  # text, and the same path
    # Where commas do not split, the line is one field, whose quotes must also close at its end.
    splits = any(isinstance(field, str) and OTHER_DELIMITERS.search(field) for field in row)
    quoting: Any = csv.QUOTE_ALL if splits else csv.QUOTE_MINIMAL
    csv.writer(file, quoting=quoting, lineterminator=ending).writerow([name, *row[1:]])
