"""Which of a run's checkpoints are written: all of them, unless its saves are rationed."""

import logging
import math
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
    """Spaces `max_saves` saves evenly over the run. The best epoch waits in memory for the next."""

    def __init__(self, workdir: Path, steps: range, max_saves: int):
        self._writer = CheckpointWriter(workdir)
        self._spacing = math.ceil(steps.stop / max_saves) if max_saves else 1
        self._saved_step = steps.start
        scores = [figures["score"] for figures in saved_scores(workdir).values()]
        self._best_score = max(scores, default=-math.inf)
        self._unsaved_best: Checkpoint | None = None

    def offer(self, checkpoint: Checkpoint, last: bool) -> None:
        """The `last` one of a launch is always saved, and is whole when this returns."""
        if checkpoint.scores and checkpoint.scores["score"] >= self._best_score:
            self._best_score, self._unsaved_best = checkpoint.scores["score"], checkpoint
        if not last and checkpoint.step // self._spacing == self._saved_step // self._spacing:
            return
        if self._unsaved_best and self._unsaved_best is not checkpoint:
            self._writer.save(self._unsaved_best)
        self._writer.save(checkpoint)
        self._saved_step, self._unsaved_best = checkpoint.step, None
        if last:
            self._writer.wait()

    def close(self) -> None:
        self._writer.close()
