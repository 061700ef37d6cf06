"""A workdir's Orbax checkpoints. Each holds a model, the rest of the train state, and its scores.

They are plain NumPy arrays that one host writes, so any number of devices or hosts can read them.
"""

import json
import logging
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from twoaspect_jax.errors import UserError
from twoaspect_jax.model.network import Weights
from twoaspect_jax.weights.saved import SavedModel

log = logging.getLogger(__name__)

FOLDER, DAMAGED = "checkpoints", "damaged"
METADATA_BYTES = 8_000_000  # ample for what Orbax writes beside the arrays
FIRST_HOST_ALONE = ocp.options.MultiprocessingOptions(
    active_processes={0}, barrier_sync_key_prefix="0"
)


@dataclass(frozen=True)
class Checkpoint:
    step: int
    model: SavedModel  # what validation scored: the averaged weights, where a run keeps them
    training: Weights  # the rest of the train state
    scores: dict[str, Any] | None = None  # None between validations


class DamagedCheckpoint(UserError):
    pass


class CheckpointWriter:
    """Saves in the background. Keeps the best checkpoint and the latest two."""

    def __init__(self, workdir: Path):
        self._folder = (workdir / FOLDER).resolve()
        self._folder.mkdir(exist_ok=True)

        def score(metrics: Any) -> float:
            return metrics["score"]

        best = policies.BestN(get_metric_fn=score, n=1, keep_checkpoints_without_metrics=False)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(n=2), best]),
            best_fn=score,  # without it, Orbax forgets the scores at a restart and deletes the best
            cleanup_tmp_directories=True,
            create=False,
            multiprocessing_options=FIRST_HOST_ALONE,
        )
        self._manager = ocp.CheckpointManager(
            self._folder, options=options, item_handlers=_handlers()
        )

    def save(self, checkpoint: Checkpoint) -> None:
        arrays = {"model": checkpoint.model.weights, "training": checkpoint.training}
        record = checkpoint.model.describe() | {
            "scores": checkpoint.scores,
            "checksums": {item: _checksum(tree) for item, tree in arrays.items()},
        }
        items = {item: ocp.args.PyTreeSave(_rekey(tree, "/", "-")) for item, tree in arrays.items()}
        with self._explaining_failure():
            self._manager.wait_until_finished()
            self._require_space(sum(a.nbytes for tree in arrays.values() for a in tree.values()))
            self._manager.save(
                checkpoint.step,
                args=ocp.args.Composite(**items, record=ocp.args.JsonSave(record)),
                metrics=checkpoint.scores and {"score": checkpoint.scores["score"]},
                force=True,
            )

    def close(self) -> None:
        with self._explaining_failure():
            self._manager.close()

    def _require_space(self, size: int) -> None:
        """A write that fails midway leaves TensorStore's threads printing tracebacks."""
        disk, needed = shutil.disk_usage(self._folder), size + METADATA_BYTES
        if disk.total and disk.free < needed:  # some mounts report no size at all
            raise OSError(f"it needs {needed / 1e6:.0f} MB, and {disk.free / 1e6:.0f} MB are free.")

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = str(error).split(" [")[0][:300]
            raise UserError(
                f"A checkpoint could not be written to {self._folder}: {cause}\nThe earlier ones "
                "are kept. If the disk is full, free some space; then run the same command again."
            ) from None


def read_checkpoint(workdir: Path, step: int, with_training: bool = True) -> Checkpoint:
    folder = (workdir / FOLDER / str(step)).resolve()
    arrays: dict[str, Weights] = {"training": {}}
    try:
        record = _record(workdir, step)
        for item in ("model", "training") if with_training else ("model",):
            reader = ocp.Checkpointer(_handlers()[item], multiprocessing_options=FIRST_HOST_ALONE)
            arrays[item] = _rekey(reader.restore(folder / item), "-", "/")
            if _checksum(arrays[item]) != record["checksums"][item]:
                raise ValueError("its checksum differs")
    except MemoryError:
        raise
    except Exception as error:  # what Orbax raises depends on which file was hit
        raise DamagedCheckpoint(f"{folder} is damaged ({str(error)[:120]}).") from None
    model = SavedModel.from_description(record, arrays["model"], folder)
    return Checkpoint(step, model, arrays["training"], record["scores"])


def latest_checkpoint(workdir: Path) -> Checkpoint | None:
    """The newest one that is whole. Damaged ones are moved aside, not deleted."""
    for step in reversed(saved_steps(workdir)):
        try:
            return read_checkpoint(workdir, step)
        except DamagedCheckpoint as error:
            (workdir / DAMAGED).mkdir(exist_ok=True)
            aside = Path(tempfile.mkdtemp(dir=workdir / DAMAGED)) / str(step)
            (workdir / FOLDER / str(step)).rename(aside)
            log.warning("%s Moved it to %s; going on from the one before.", error, aside)
    return None


def saved_steps(workdir: Path) -> list[int]:
    return sorted(int(path.name) for path in (workdir / FOLDER).glob("*") if path.name.isdigit())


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


def _record(workdir: Path, step: int) -> dict[str, Any]:
    return json.loads((workdir / FOLDER / str(step) / "record" / "record.json").read_bytes())


def _handlers() -> dict[str, Any]:
    alone: dict[str, Any] = {"multiprocessing_options": FIRST_HOST_ALONE}
    return {
        "model": ocp.PyTreeCheckpointHandler(**alone),
        "training": ocp.PyTreeCheckpointHandler(**alone),
        "record": ocp.JsonCheckpointHandler("record.json", **alone),
    }


def _rekey(arrays: Weights, old: str, new: str) -> Weights:
    """Orbax makes a path of each name, so names hold no slash on disk."""
    return {name.replace(old, new): np.asarray(array) for name, array in arrays.items()}


def _checksum(arrays: Weights) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
    return checksum
