"""A workdir's checkpoints. Each holds a model, the rest of the train state, and its scores.

training/checkpoint_writer.py writes them.
"""

import logging
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from twoaspect_jax.buckets import in_bucket
from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.files import write_text
from twoaspect_jax.model.assembly import Weights
from twoaspect_jax.weights.checkpoint_files import is_as_written, read_items, read_record
from twoaspect_jax.weights.migrations import MIGRATION_ERRORS, is_format_1, migrate_checkpoint
from twoaspect_jax.weights.saved import SavedModel
from twoaspect_jax.workdir import RUN_RECORD, read_run_record

log = logging.getLogger(__name__)

FOLDER, DAMAGED = "checkpoints", "damaged"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    model: SavedModel  # what validation scored: the averaged weights, where a run keeps them
    training: Weights  # the rest of the train state
    scores: dict[str, Any] | None = None  # None between validations


class DamagedCheckpoint(UserError):
    pass


def read_checkpoint(workdir: Path, step: int, with_training: bool = True) -> Checkpoint:
    folder = workdir / FOLDER / str(step)
    try:
        record = read_record(folder)
        items = ["model", "training"] if with_training or is_format_1(record) else ["model"]
        arrays = read_items(folder, items)
    except MemoryError:
        raise
    except Exception as error:  # Orbax's errors do not tell damage from any other trouble
        raise _diagnose(folder, error) from None
    if is_format_1(record):
        settings = read_run_record(workdir)["config"]
        try:
            record, arrays = migrate_checkpoint(record, arrays, settings)
        except MIGRATION_ERRORS as error:
            cause = f"{folder} or its {RUN_RECORD} is damaged ({error!r})"
            raise UserError(f"{cause}; restore it.") from None
    model = SavedModel.from_description(record, arrays["model"], folder)
    return Checkpoint(step, model, arrays.get("training", {}), record["scores"])


def _diagnose(folder: Path, error: Exception) -> UserError:
    try:
        whole = is_as_written(folder)
    except OSError as denied:
        return UserError(f"{folder} cannot be opened: {denied}\nMend that, and try again.")
    if whole:
        return UserError(
            f"{folder} is whole, but Orbax {ocp.__version__} does not read it: {one_line(error)}\n"
            f"Try again, or with the package versions that {RUN_RECORD} lists."
        )
    return DamagedCheckpoint(f"{folder} is damaged ({str(error)[:120]}).")


def latest_checkpoint(workdir: Path) -> Checkpoint | None:
    """The newest one that is whole. Only once it is read are later, damaged ones moved aside."""
    damaged: dict[int, DamagedCheckpoint] = {}
    for step in reversed(saved_steps(workdir)):
        try:
            checkpoint = read_checkpoint(workdir, step)
        except DamagedCheckpoint as error:
            damaged[step] = error
            continue
        for later, cause in damaged.items():
            _move_aside(workdir, later, cause)
        return checkpoint
    if damaged:
        raise UserError(
            f"None of the checkpoints in {workdir} can be read, and none was changed. "
            f"{damaged[max(damaged)]}\nRestore them, try the package versions that {RUN_RECORD} "
            "lists, or give another --workdir to start again."
        )
    return None


def _move_aside(workdir: Path, step: int, cause: DamagedCheckpoint) -> None:
    aside = workdir / DAMAGED / uuid.uuid4().hex[:8] / str(step)
    aside.parent.mkdir(parents=True)
    write_text(aside.parent / "cause.txt", f"{cause}\n")  # no bucket has an empty folder
    (workdir / FOLDER / str(step)).rename(aside)
    log.warning("%s Moved it to %s; going on from the one before.", cause, aside)


def saved_steps(workdir: Path) -> list[int]:
    folders = (workdir / FOLDER).iterdir() if (workdir / FOLDER).exists() else ()
    steps = [folder for folder in folders if folder.name.isdigit()]
    if in_bucket(workdir):  # there, Orbax writes under the final name, and marks the end
        steps = list(filter(ocp.utils.is_checkpoint_finalized, steps))
    return sorted(int(folder.name) for folder in steps)


def saved_scores(workdir: Path) -> dict[int, dict[str, Any]]:
    """By step, for the checkpoints that were validated."""
    scores = {}
    for step in saved_steps(workdir):
        try:
            scores[step] = read_record(workdir / FOLDER / str(step))["scores"]
        except (FileNotFoundError, ValueError, KeyError):
            log.warning("%s is damaged and left out.", workdir / FOLDER / str(step))
    return {step: figures for step, figures in scores.items() if figures}


def best_of(scores: dict[int, dict[str, Any]]) -> int:
    """The step; of equal scores, the later."""
    return max(scores, key=lambda step: (scores[step]["score"], step))


def best_step(workdir: Path) -> int:
    scores = saved_scores(workdir)
    if not scores:
        raise UserError(f"{workdir} has no validated checkpoint yet; train for at least one epoch.")
    return best_of(scores)
