"""Which of a run's checkpoints are written, since one can take longer than an epoch."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from twoaspect_jax.buckets import resolved
from twoaspect_jax.training.checkpoint_writer import CheckpointWriter
from twoaspect_jax.weights.checkpoints import Checkpoint, saved_scores

log = logging.getLogger(__name__)

# Drive moves deleted files to its bin, where they still count against the account's 15 GB.
DRIVE_FOLDERS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives"}
DRIVE_BYTES, DRIVE_SAVES = 5e9, range(2, 13)
CHECKPOINTS_PER_SAVE = 2  # at most: the latest, and a better one since the last save


def default_max_saves(workdir: Path, checkpoint_bytes: int) -> int:
    """0, for no limit, except on Google Drive."""
    if not DRIVE_FOLDERS.intersection(resolved(workdir).parts):
        return 0
    per_save = CHECKPOINTS_PER_SAVE * checkpoint_bytes
    saves = min(max(int(DRIVE_BYTES / per_save), DRIVE_SAVES[0]), DRIVE_SAVES[-1])
    log.info(
        "Google Drive keeps deleted files in its bin, so this run saves at most %d times, "
        "%.1f GB in all. train.max_saves changes that.",
        saves,
        saves * per_save / 1e9,
    )
    return saves


class Saver:
    """Spaces `max_saves` saves evenly over the run, and `pause` seconds apart at least.

    The best epoch waits in memory for the next one. `before_save(last)` may refuse by raising.
    """

    def __init__(
        self,
        workdir: Path,
        steps: range,
        max_saves: int,
        pause: float,
        before_save: Callable[[bool], None],
    ):
        self._writer, self._before_save = CheckpointWriter(workdir), before_save
        self._spacing = math.ceil(steps.stop / max_saves) if max_saves else 1
        self._pause = pause
        self._saved_step, self._saved_at = steps.start, -math.inf
        scores = [figures["score"] for figures in saved_scores(workdir).values()]
        self._best_score = max(scores, default=-math.inf)
        self._unsaved_best: Checkpoint | None = None

    def offer(self, checkpoint: Checkpoint, last: bool) -> None:
        """The `last` one of a launch is always saved, and is whole when this returns."""
        if checkpoint.scores and checkpoint.scores["score"] >= self._best_score:
            self._best_score, self._unsaved_best = checkpoint.scores["score"], checkpoint
        spaced = checkpoint.step // self._spacing > self._saved_step // self._spacing
        if last or (spaced and time.monotonic() - self._saved_at >= self._pause):
            self._save(checkpoint, last)

    def close(self) -> None:
        """A run that ends in an error keeps its best epoch too."""
        with closing(self._writer):
            if self._unsaved_best:
                self._save(self._unsaved_best, last=True)

    def _save(self, checkpoint: Checkpoint, last: bool) -> None:
        best, self._unsaved_best = self._unsaved_best, None
        self._before_save(last)
        if best and best is not checkpoint:
            self._writer.save(best)
        self._writer.save(checkpoint)
        self._saved_step, self._saved_at = checkpoint.step, time.monotonic()
        if last:
            self._writer.wait()
