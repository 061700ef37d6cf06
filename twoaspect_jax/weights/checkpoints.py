"""A workdir's Orbax checkpoints. Each holds a model, the rest of the train state, and its scores.

They are plain NumPy arrays that one host writes, so any number of devices or hosts can read them.
training/checkpoint_writer.py writes them.
"""

import json
import logging
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import flags

from twoaspect_jax.buckets import in_bucket, resolved
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import write_text
from twoaspect_jax.model.network import Weights
from twoaspect_jax.weights.saved import SavedModel, migrate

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
        record, arrays = read_items(
            workdir, step, ["model", "training"] if with_training else ["model"]
        )
    except MemoryError:
        raise
    except Exception as error:  # what Orbax raises depends on which file was hit
        raise DamagedCheckpoint(f"{folder} is damaged ({str(error)[:120]}).") from None
    model = SavedModel.from_description(migrate(record, workdir), arrays["model"], folder)
    return Checkpoint(step, model, arrays.get("training", {}), record["scores"])


def latest_checkpoint(workdir: Path) -> Checkpoint | None:
    """The newest one that is whole. Damaged ones are moved aside, not deleted."""
    for step in reversed(saved_steps(workdir)):
        try:
            return read_checkpoint(workdir, step)
        except DamagedCheckpoint as error:
            aside = workdir / DAMAGED / uuid.uuid4().hex[:8] / str(step)
            aside.parent.mkdir(parents=True)
            write_text(aside.parent / "cause.txt", f"{error}\n")  # no bucket has an empty folder
            (workdir / FOLDER / str(step)).rename(aside)
            log.warning("%s Moved it to %s; going on from the one before.", error, aside)
    return None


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
            scores[step] = _record(workdir, step)["scores"]
        except (OSError, ValueError, KeyError):
            log.warning("%s is damaged and left out.", workdir / FOLDER / str(step))
    return {step: figures for step, figures in scores.items() if figures}


def best_step(workdir: Path) -> int:
    scores = saved_scores(workdir)
    if not scores:
        raise UserError(f"{workdir} has no validated checkpoint yet; train for at least one epoch.")
    return max(scores, key=lambda step: (scores[step]["score"], step))


def read_items(
    workdir: Path, step: int, items: list[str]
) -> tuple[dict[str, Any], dict[str, Weights]]:
    record, arrays = _record(workdir, step), {}
    for item in items:
        reader = ocp.Checkpointer(handlers()[item], multiprocessing_options=first_host_alone())
        found = reader.restore(resolved(workdir / FOLDER / str(step) / item))
        arrays[item] = rekey(found, "-", "/")
        if checksum(arrays[item]) != record["checksums"][item]:
            raise ValueError("its checksum differs")
    return record, arrays


def _record(workdir: Path, step: int) -> dict[str, Any]:
    return json.loads((workdir / FOLDER / str(step) / "record" / "record.json").read_bytes())


def first_host_alone() -> Any:
    if jax.distributed.is_initialized():
        # Orbax would number hosts by jax.process_index(), and meet them by the launcher's numbers.
        flags.FLAGS["experimental_orbax_use_distributed_process_id"].value = True
        flags.FLAGS.mark_as_parsed()
    return ocp.options.MultiprocessingOptions(active_processes={0}, barrier_sync_key_prefix="0")


def handlers() -> dict[str, Any]:
    alone: dict[str, Any] = {"multiprocessing_options": first_host_alone()}
    return {
        "model": ocp.PyTreeCheckpointHandler(**alone),
        "training": ocp.PyTreeCheckpointHandler(**alone),
        "record": ocp.JsonCheckpointHandler("record.json", **alone),
    }


def rekey(arrays: Weights, old: str, new: str) -> Weights:
    """Orbax makes a path of each name, so names hold no slash on disk."""
    return {name.replace(old, new): np.asarray(array) for name, array in arrays.items()}


def checksum(arrays: Weights) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(np.asarray(arrays[name]).tobytes(), total)
    return total
