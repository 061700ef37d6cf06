"""Writes a prediction's files as its frames come, so that neither old nor new results are lost.

Each file is written under a name such as talk.partial.csv, and takes its own name once it is whole.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from twoaspect_jax.errors import one_line
from twoaspect_jax.files import is_stream, put_in_place
from twoaspect_jax.inference.results import Frame
from twoaspect_jax.outputs import Kind, holds_data

Painter = Callable[[Frame], None]


def partial_name(path: Path) -> Path:
    if is_stream(path):
        return path
    target = path.resolve() if path.is_symlink() else path
    return target.with_name(f"{target.stem}.partial{path.suffix}")


@dataclass(frozen=True)
class Output:
    path: Path
    kind: Kind
    open: Callable[[Path], AbstractContextManager[Painter]]  # gives what to call with each frame

    @property
    def partial(self) -> Path:
        return partial_name(self.path)

    def names(self) -> list[tuple[Path, Kind]]:
        return [(path, self.kind) for path in dict.fromkeys((self.path, self.partial))]


class Recording:
    """One output on its way. Nothing is written before the first frame.

    It goes on after `kept_bytes` of an earlier run's unfinished file.
    """

    def __init__(self, output: Output, kept_bytes: int = 0):
        self.output, self.failure = output, ""
        self.written: Path | None = None  # once it has ended
        self._held = ExitStack()
        self._paint: Painter | None = None
        if kept_bytes:
            os.truncate(output.partial, kept_bytes)
            self._paint = self._held.enter_context(output.open(output.partial))

    @property
    def begun(self) -> bool:
        return self._paint is not None

    def add(self, frame: Frame) -> None:
        if not self.failure:
            with self._failing_alone():
                if self._paint is None:
                    self._paint = self._held.enter_context(self._begin())
                self._paint(frame)

    def end(self, finished: bool, every_input_read: bool) -> None:
        """Results with gaps replace no earlier ones."""
        with self._failing_alone():
            self._held.close()
        path, partial = self.output.path, self.output.partial
        if self._paint is None or not partial.exists():
            return
        whole = finished and not self.failure and (every_input_read or not holds_data(path))
        if whole and partial != path:
            put_in_place(partial, path.resolve())
        self.written = path if whole else partial

    def _begin(self) -> AbstractContextManager[Painter]:
        partial = self.output.partial
        if partial != self.output.path:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)
        return self.output.open(partial)

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """A full disk under the overlay must not cost the table."""
        try:
            yield
        except BrokenPipeError:
            raise
        except Exception as error:  # the encoders and the plotter each have their own
            cause = f"{self.output.path} could not be written: {one_line(error)}"
            self.failure = self.failure or cause
