"""CSV rows whose first field is a user's file name, which must stay text in a spreadsheet."""

import csv
import re
from collections.abc import Sequence
from typing import Any, TextIO

FORMULA = re.compile(r"\s*[=+@-]")
OTHER_DELIMITERS = re.compile(r"[;\t\r\n]| [=+@]")


def write_row(file: TextIO, row: Sequence[object], ending: str = "\r\n") -> None:
    name = str(row[0])
    if FORMULA.match(name):
        name = f"./{name}"  # text, and the same path
    # Where commas do not split, the line is one field, whose quotes must also close at its end.
    quoting: Any = csv.QUOTE_ALL if OTHER_DELIMITERS.search(name) else csv.QUOTE_MINIMAL
    csv.writer(file, quoting=quoting, lineterminator=ending).writerow([name, *row[1:]])
