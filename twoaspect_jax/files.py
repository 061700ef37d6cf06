"""Where caches live, and how a file is written so that it is whole or absent."""

import atexit
import hashlib
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from twoaspect_jax.buckets import in_bucket, resolved

PathLike = str | os.PathLike[str]

PLAIN_PATH = re.compile(r"([A-Za-z]:)?[\w/ .-]+")
STREAM_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "twoaspect"
    folder = Path(os.environ.get("TWOASPECT_CACHE") or default).expanduser() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def plain_path(folder: Path) -> Path:
    """The folder under an absolute name that Orbax and others cannot take for a pattern."""
    folder = resolved(folder)
    if in_bucket(folder) or PLAIN_PATH.fullmatch(folder.as_posix()):
        return folder
    link = _links() / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    if not os.path.lexists(link):
        _link_folder(link, folder)
    return link


def _link_folder(link: Path, folder: Path) -> None:
    if sys.platform == "win32":  # where a symbolic link needs an administrator
        import _winapi

        folder.mkdir(parents=True, exist_ok=True)
        _winapi.CreateJunction(str(folder), str(link))
    else:
        link.symlink_to(folder)


@cache
def _links() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="twoaspect-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def is_stream(path: Path) -> bool:
    """Such as a pipe or /dev/stdout, which is written to but never replaced."""
    return path.exists() and (not path.is_file() or str(path.parent) in STREAM_FOLDERS)


@contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the file's place only if the block ends well."""
    if in_bucket(path) or is_stream(path):  # a bucket shows a file only once it is whole
        yield path
        return
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield draft
        put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def put_in_place(draft: Path, path: Path) -> None:
    with draft.open("ab") as written:
        os.fsync(written.fileno())
    draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with whole_or_absent(path) as draft:
        draft.write_bytes(text.encode(errors="backslashreplace"))  # paths need not be UTF-8
