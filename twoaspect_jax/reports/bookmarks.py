"""How far a batch has come, in a hidden file beside its unfinished table. It has a line a part."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from twoaspect_jax.files import is_stream
from twoaspect_jax.inference.media import Clip
from twoaspect_jax.reports.recording import Output

BLOCK = 2**20


class Bookmarks:
    """A part counts as done only if the settings, its files and its rows are as they were."""

    def __init__(self, table: Output, settings: str, parts: Sequence[Sequence[Clip]]):
        self._table = table.partial
        self._path = self._table.with_name(f".{self._table.name}.done")
        # The last part ends the run, and a stream cannot be taken up again.
        self._keys = [] if is_stream(table.path) else [_key(settings, p) for p in parts[:-1]]
        self._size = self._checksum = 0

    def find(self) -> tuple[int, int, list[str]]:
        """The parts that are done, their bytes in the table, and their inputs' problems."""
        done, problems = [], []
        with suppress(OSError, ValueError, KeyError, TypeError):  # a kill may cut a line short
            lines = self._path.read_text(encoding="ascii").splitlines()
            for key, line in zip(self._keys, lines, strict=False):
                mark = json.loads(line)
                if mark["key"] != key or mark["checksum"] != self._checksum_to(mark["size"]):
                    break
                self._size, self._checksum = mark["size"], mark["checksum"]
                done.append(line)
                problems += mark["problems"]
        self.clear()
        self._append(done)
        return len(done), self._size, problems

    def add(self, part: int, problems: list[str], begun: bool) -> None:
        """Until the table is `begun`, its file is an earlier run's."""
        if part < len(self._keys):
            size = self._table.stat().st_size if begun else 0
            self._size, self._checksum = size, self._checksum_to(size)
            mark = {"key": self._keys[part], "size": size, "checksum": self._checksum}
            self._append([json.dumps(mark | {"problems": problems})])

    def any(self) -> bool:
        return self._path.exists()

    def clear(self) -> None:
        if self.any():
            self._path.unlink()

    def _append(self, lines: list[str]) -> None:
        if lines:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="ascii") as file:
                file.writelines(f"{line}\n" for line in lines)

    def _checksum_to(self, size: int) -> int:
        checksum = self._checksum
        if size > self._size:
            with self._table.open("rb") as file:
                file.seek(self._size)
                for start in range(self._size, size, BLOCK):
                    checksum = zlib.crc32(file.read(min(BLOCK, size - start)), checksum)
        return checksum


def _key(settings: str, clips: Sequence[Clip]) -> str:
    stamps = [_stamp(file) for clip in clips for file in clip.files]
    return hashlib.sha256(ascii((settings, stamps)).encode()).hexdigest()[:32]


def _stamp(file: Path) -> tuple[object, ...]:
    with suppress(OSError):  # which is told when the file is read
        status = file.stat()
        return str(file), status.st_size, status.st_mtime_ns, status.st_mode
    return (str(file),)
