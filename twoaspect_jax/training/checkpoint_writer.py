"""Writes the checkpoints that weights/checkpoints.py reads."""

import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as policies

from twoaspect_jax.buckets import in_bucket, resolved
from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.model.network import Weights
from twoaspect_jax.weights import checkpoints
from twoaspect_jax.weights.checkpoints import Checkpoint, checksum, rekey

TRIAL = ".trial"
METADATA_BYTES = 8_000_000  # ample for what Orbax writes beside the arrays
FULL_DISK = re.compile("No space left|Disk quota exceeded|MB are free")


class CheckpointWriter:
    """Saves in the background. Keeps the best checkpoint and the latest two."""

    def __init__(self, workdir: Path):
        self._manager = _Manager(workdir)
        self._failure = f"The earlier checkpoints are kept, but {workdir} did not take a new one"

    def save(self, checkpoint: Checkpoint) -> None:
        arrays = {"model": checkpoint.model.weights, "training": checkpoint.training}
        record = checkpoint.model.describe() | {"scores": checkpoint.scores}
        with _explaining(self._failure):
            self._manager.write(checkpoint.step, arrays, record)

    def wait(self) -> None:
        with _explaining(self._failure):
            self._manager.wait_until_finished()

    def close(self) -> None:
        with _explaining(self._failure):
            self._manager.close()


def check_storage(workdir: Path) -> None:
    """Writes a tiny checkpoint and reads it back, so that no epoch is trained in vain."""
    trial, arrays = workdir / TRIAL, {"model": {"one": np.ones(1)}}
    mend = (
        "Give another --workdir. For a mounted bucket, which may not rename folders, give its "
        "address: --workdir=gs://BUCKET/DIR."
    )
    if in_bucket(workdir):
        mend = "Check that you may write to the bucket."
    with _explaining(f"{workdir} cannot hold checkpoints", mend):
        try:
            _remove(trial)  # a killed run's
            with closing(_Manager(trial)) as manager:
                manager.write(0, arrays, {"scores": None})
            checkpoints.read_items(trial, 0, list(arrays))
        finally:
            with suppress(OSError):
                _remove(trial)


class _Manager(ocp.CheckpointManager):
    def __init__(self, workdir: Path):
        def score(metrics: Any) -> float:
            return metrics["score"]

        best = policies.BestN(get_metric_fn=score, n=1, keep_checkpoints_without_metrics=False)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(n=2), best]),
            best_fn=score,  # without it, Orbax forgets the scores at a restart and deletes the best
            cleanup_tmp_directories=True,
            create=False,
            multiprocessing_options=checkpoints.first_host_alone(),
        )
        folder = resolved(workdir / checkpoints.FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(folder, options=options, item_handlers=checkpoints.handlers())

    def reached_preemption(self, step: int) -> bool:
        """The training loop handles SIGTERM, so the service that Orbax would ask is off."""
        return False

    def write(self, step: int, arrays: dict[str, Weights], record: dict[str, Any]) -> None:
        record = record | {"checksums": {item: checksum(tree) for item, tree in arrays.items()}}
        items = {item: ocp.args.PyTreeSave(rekey(tree, "/", "-")) for item, tree in arrays.items()}
        self.wait_until_finished()
        size = sum(array.nbytes for tree in arrays.values() for array in tree.values())
        _require_space(self.directory, size + METADATA_BYTES)
        self.save(
            step,
            args=ocp.args.Composite(**items, record=ocp.args.JsonSave(record)),
            metrics=record["scores"] and {"score": record["scores"]["score"]},
            force=True,
        )


def _require_space(folder: epath.Path, needed: int) -> None:
    """A write that fails midway leaves TensorStore's threads printing tracebacks."""
    if not in_bucket(folder):
        disk = shutil.disk_usage(folder)
        if disk.total and disk.free < needed:  # some mounts report no size at all
            raise OSError(f"it needs {needed / 1e6:.0f} MB, and {disk.free / 1e6:.0f} MB are free.")


@contextmanager
def _explaining(
    failure: str, mend: str = "Mend that, and run the same command again."
) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each kind of storage has its own
        if FULL_DISK.search(str(error)):
            mend = "Free some space, and run the same command again."
        cause = re.split(r" \[\w+='", one_line(error))[0]  # TensorStore adds its whole state
        raise UserError(f"{failure}: {cause}\n{mend}") from None


def _remove(folder: Path) -> None:
    if folder.exists():
        epath.Path(folder).rmtree()
