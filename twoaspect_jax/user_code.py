"""Runs a Python file that the user has named. Nothing that a model or a workdir says leads here."""

import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.files import PathLike


def run_file(name: PathLike) -> dict[str, Any]:
    """Gives the names that it defines. It may import its neighbours."""
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"{name} is not a file; name a Python file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a neighbour hides no installed package
    with errors_of(name):
        return runpy.run_path(str(path))


@contextmanager
def errors_of(name: PathLike) -> Iterator[None]:
    """Turns an error in the file's code into a message with its line."""
    try:
        yield
    except Exception as error:
        path = str(Path(name).expanduser().absolute())
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == path]
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{name}{''.join(lines[-1:])}: {kind}{one_line(error)}") from error
