"""Where caches live, and how outputs are written without harm to anything else."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from twoaspect_jax.buckets import in_bucket
from twoaspect_jax.errors import UserError

PathLike = str | os.PathLike[str]


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "twoaspect"
    folder = Path(os.environ.get("TWOASPECT_CACHE") or default).expanduser() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the file's place only if the block ends well."""
    # A bucket shows a file only once it is whole, and /dev/stdout must not be replaced.
    if in_bucket(path) or (path.exists() and not path.is_file()):
        yield path
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{os.getpid()}-{path.name}")
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_or_absent(path) as draft:
        draft.write_text(text, encoding="utf-8")


def protect_inputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Refuses outputs that are inputs, under any name or link, or that are one another."""
    named = [path for path in outputs if path]
    if len({path.resolve() for path in named}) < len(named):
        raise UserError("Two outputs have the same name; give each its own.")
    existing = [path for path in named if path.exists()]
    for path in existing:
        if path.is_dir():
            raise UserError(f"{path} is a folder; name a file to write.")
    for source in inputs if existing else ():
        if source.exists() and any(source.samefile(path) for path in existing):
            raise UserError(f"{source} is an input and would be overwritten; name another output.")
