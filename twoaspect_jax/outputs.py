"""Checks, before any work is done, that a command's outputs can be written without harm."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from twoaspect_jax.errors import UserError
from twoaspect_jax.files import is_stream

METADATA_REACH = 2**16  # bytes from either end of a picture or a video


@dataclass(frozen=True)
class Kind:
    """What a command writes, and how to know an earlier one, which it may replace."""

    name: str
    recognises: Callable[[Path], bool]

    @classmethod
    def marked(cls, name: str, mark: str) -> "Kind":
        """For files that carry a mark in their header or their metadata."""

        def recognises(path: Path) -> bool:
            with path.open("rb") as file:
                start = file.read(METADATA_REACH)
                file.seek(-len(start), os.SEEK_END)
                return mark.encode() in start + file.read()

        return cls(name, recognises)


OVERLAY_MARK, TIMELINE_MARK = "An overlay by twoaspect", "A timeline by twoaspect"


def _is_overlay(path: Path) -> bool:
    """An MP4's metadata comes last, so one that a kill cut short has only its encoder's mark."""
    marks = [OVERLAY_MARK, *["x264 - core"] * path.stem.endswith(".partial")]
    return any(Kind.marked("", mark).recognises(path) for mark in marks)


DRAWINGS = {  # by how their names end, in a folder of them
    "-overlay": Kind("an overlay", _is_overlay),
    "-timeline": Kind.marked("a timeline", TIMELINE_MARK),
}


def check_outputs(outputs: Sequence[tuple[Path, Kind]], inputs: Iterable[Path] = ()) -> None:
    if len({path.resolve() for path, _ in outputs}) < len(outputs):
        raise UserError("Two outputs have the same name; give each its own.")
    existing = {_identity(path) for path, _ in outputs if path.exists()}
    for source in inputs if existing else ():
        if source.exists() and _identity(source) in existing:
            raise UserError(f"{source} is an input and would be overwritten; name another output.")
    for path, kind in outputs:
        if path.is_dir():
            raise UserError(f"{path} is a folder; name a file to write.")
        if is_stream(path):
            continue
        if holds_data(path) and not kind.recognises(path):
            raise UserError(
                f"{path} exists and is not {kind.name}, so it would be lost; "
                "name another output, or delete it first."
            )
        _check_writable(path)


def begins_with_line(path: Path, line: str) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(2 * len(line)).strip() == line


def holds_data(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _check_writable(path: Path) -> None:
    nearest = next(folder for folder in path.resolve().parents if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
        if path.exists():
            path.open("ab").close()
    except OSError as error:
        raise UserError(
            f"{path} cannot be written: {error.strerror}; name another output."
        ) from None
