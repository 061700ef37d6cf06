"""A CSV file's or an Excel sheet's rows, by the meaning of their columns."""

import csv
import datetime
import io
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from twoaspect_jax.errors import UserError, one_line, some_of

log = logging.getLogger(__name__)

HEADINGS = {  # each column, and what else it may be called
    "file": "filename file_name video video_file image photo source path clip",
    "start": "start_time begin begin_time onset from",
    "end": "end_time stop offset to",
    "time": "timestamp duration",  # refused: ignored, it would spread a label over the whole file
    "frame": "frame_number",
    "start_frame": "first_frame",
    "end_frame": "last_frame",
    "label": "class expression emotion category",
    "valence": "",
    "arousal": "",
    "person": "participant participant_id subject subject_id person_id",
    "face": "",
}
MEANINGS = {name: key for key, others in HEADINGS.items() for name in [key, *others.split()]}
ACTION_UNIT = re.compile(r"au_?0*(\d+)")
THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")  # or decimals
SECONDS = re.compile(r"_(s|sec|secs|seconds)$")
Row = tuple[int, dict[str, str]]  # its number in the file, and its cells by column
Cells = list[tuple[int, list[str]]]


def read_sheet(path: Path) -> list[Row]:
    """Whatever stands above the header is a title."""
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is in a format that is not read; save it as .xlsx or as CSV.")
    readings = _excel(path) if path.suffix.lower() in (".xlsx", ".xlsm") else _delimited(path)
    tables = {name: table for name, cells in readings.items() if (table := _from_header(cells))}
    if not tables:
        raise UserError(
            f"{path} has no header with a column of labels. Write one such as "
            "file,start,end,label; valence, arousal and AU12 are labels too."
        )
    if len(tables) > 1 and path.suffix.lower().startswith(".xls"):
        raise UserError(f"{path} has labels on the sheets {some_of(list(tables))}; keep one.")
    reading = max(tables, key=lambda name: _known(tables[name][0][1]))
    (line, header), *rows = tables[reading]
    columns = list(map(_meaning, header))
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        both = some_of([h for h, name in zip(header, columns, strict=True) if name == repeated[0]])
        raise UserError(f"{path}, line {line}: {both} each mean {repeated[0]}; keep one.")
    if unused := [h for h, name in zip(header, columns, strict=True) if h and not name]:
        log.warning("%s: these columns are not used: %s.", path, some_of(unused))
    found = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line} has more fields than the header; put quotes around any that "
                "holds a comma."
            )
        row = {
            name: cell
            for name, cell in zip(columns, cells + [""] * len(header), strict=False)
            if name
        }
        if reading == "," and (unclear := list(filter(THOUSANDS.fullmatch, row.values()))):
            raise UserError(
                f"{path}, line {line}: {unclear[0]} is unclear; write it without a comma."
            )
        if any(row.values()) and cells != header:
            found.append((line, row))
    return found


def _meaning(heading: str) -> str:
    name = SECONDS.sub("", re.sub(r"[\W_]+", "_", heading.casefold()).strip("_"))
    return f"AU{unit[1]}" if (unit := ACTION_UNIT.fullmatch(name)) else MEANINGS.get(name, "")


def _known(header: Iterable[str]) -> int:
    return len(list(filter(_meaning, header)))


def _from_header(cells: Cells) -> Cells:
    for index, (_, row) in enumerate(cells):
        meanings = list(filter(None, map(_meaning, row)))
        labels = [n for n in meanings if n in ("label", "valence", "arousal") or n.startswith("AU")]
        if labels and len(meanings) > 1:
            return cells[index:]
    return []


def _delimited(path: Path) -> dict[str, Cells]:
    """As each delimiter splits it."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(
            f"{path} is not UTF-8 text; save it as CSV in UTF-8, or as .xlsx."
        ) from None
    readings = {}
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        try:
            readings[delimiter] = [(reader.line_num, [c.strip() for c in row]) for row in reader]
        except csv.Error as error:
            raise UserError(
                f"{path}, line {reader.line_num}: {error}; look for a stray quote."
            ) from None
    return readings


def _excel(path: Path) -> dict[str, Cells]:
    import openpyxl

    content = io.BytesIO(path.read_bytes())
    try:
        book = openpyxl.load_workbook(content, data_only=True)
    except Exception as error:  # its zip's or its XML's
        raise UserError(f"{path} is not an Excel file, or is damaged: {one_line(error)}") from None
    return {
        sheet.title: [(row[0].row, list(map(_text, row))) for row in sheet.iter_rows()]
        for sheet in book.worksheets
    }


def _text(cell: Any) -> str:
    """Excel takes a typed 1:30 for hours and minutes, so such a time is marked, and refused."""
    value = cell.value
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        seconds = value.total_seconds()
        in_hours = "s" not in cell.number_format.lower()
        return f"{seconds / 3600:g} hours" if in_hours and seconds else f"{seconds:.4f}"
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    return "" if value is None else str(value).strip()
