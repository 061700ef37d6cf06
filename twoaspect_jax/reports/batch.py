"""Predicts clip after clip into one table, with drawings of each, and goes on after a stop."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, groupby
from threading import Event

from twoaspect_jax.api import UnreadInputs
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.media import Clip
from twoaspect_jax.inference.results import Frame
from twoaspect_jax.outputs import holds_data
from twoaspect_jax.progress import progress_bar
from twoaspect_jax.reports.bookmarks import Bookmarks
from twoaspect_jax.reports.recording import Output, Recording
from twoaspect_jax.stopping import Interrupted, stop_requests

log = logging.getLogger(__name__)

PHOTOS_A_PART = 256


@dataclass
class Batch:
    """`predict(clips, on_read=, stopped=)` gives frames; `settings` is all that decides them."""

    predict: Callable[..., Iterator[Frame]]
    settings: str
    table: Output
    drawings: dict[Clip, list[Output]]  # for every clip, in order
    problems: list[str]
    summarise: Callable[[Recording], None] | None = None
    _notes: list[str] = field(default_factory=list)
    _failures: list[str] = field(default_factory=list)  # of outputs, where problems are of inputs

    def run(self) -> None:
        parts = _parts(list(self.drawings))
        bookmarks = Bookmarks(self.table, self.settings, parts)
        done, kept_bytes, earlier_problems = bookmarks.find()
        if done:
            clips = sum(map(len, parts[:done]))
            log.info("Going on after %d of %d inputs.", clips, len(self.drawings))
        self.problems += earlier_problems
        counts = [clip.count_frames() for part in parts[done:] for clip in part]
        total = sum(filter(None, counts)) if all(counts) else None

        table, finished = Recording(self.table, kept_bytes), False
        with stop_requests() as stop, progress_bar("Predicting", "frames", total=total) as bar:
            try:
                for index, part in enumerate(parts[done:], done):
                    problems = self._record(part, table, bar.update, stop)
                    self.problems += problems
                    if stop.is_set() or table.failure:
                        break
                    if not self._failures:
                        bookmarks.add(index, problems, table.begun)
                else:
                    finished = True
            except UserError as error:
                self._failures.append(str(error))
            except KeyboardInterrupt:
                stop.set()
            finally:
                self._end(table, finished, not self.problems)
        if finished and table.written == self.table.path:
            bookmarks.clear()
        elif bookmarks.any():
            self._notes.append("The same command goes on after the inputs that are done.")
        if finished and self.summarise:
            self.summarise(table)
        self._tell(stop.is_set())

    def _record(
        self, clips: Sequence[Clip], table: Recording, on_read: Callable[[], object], stop: Event
    ) -> list[str]:
        """Gives what was wrong with the inputs."""
        clip_of = {str(file): clip for clip in clips for file in clip.files}
        frames = self.predict(clips, on_read=on_read, stopped=stop.is_set)
        shown, drawings, problems, finished = None, list[Recording](), list[str](), False
        try:
            for frame in frames:
                if clip_of[frame.source] is not shown:
                    for drawing in drawings:
                        self._end(drawing, not stop.is_set(), every_input_read=True)
                    shown = clip_of[frame.source]
                    drawings = list(map(Recording, self.drawings[shown]))
                table.add(frame)
                if table.failure:
                    break
                for drawing in () if stop.is_set() else drawings:  # they would hold up the rows
                    drawing.add(frame)
            else:
                finished = True
        except UnreadInputs as error:
            problems, finished = [str(error)], True
        finally:
            for drawing in drawings:
                self._end(drawing, finished and not stop.is_set(), len(clips) > 1 or not problems)
        for clip in clips if shown is None else ():
            for output in self.drawings[clip]:
                self._end(Recording(output), finished, every_input_read=False)
        return problems

    def _end(self, recording: Recording, finished: bool, every_input_read: bool) -> None:
        recording.end(finished, every_input_read)
        path, written = recording.output.path, recording.written
        self._failures += filter(None, [recording.failure])
        if written and (written != path or not every_input_read):
            self._notes.append(f"What could be made is in {written}.")
        if written != path and holds_data(path):
            self._notes.append(f"{path} is from an earlier run, and was left as it is.")

    def _tell(self, stopped: bool) -> None:
        lines = [*self.problems, *self._failures, *self._notes]
        if stopped:
            raise Interrupted("\n".join(["Stopped.", *lines]))
        if self.problems or self._failures:
            raise UserError("\n".join(lines))
        for note in self._notes:
            log.warning(note)


def _parts(clips: list[Clip]) -> list[tuple[Clip, ...]]:
    """What is done whole, or done again: a video, or some photos, which share batches."""
    parts: list[tuple[Clip, ...]] = []
    for photos, run in groupby(clips, lambda clip: clip.kind == "photo"):
        parts += batched(run, PHOTOS_A_PART if photos else 1, strict=False)
    return parts
