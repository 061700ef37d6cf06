"""Writes the checkpoints that weights/checkpoints.py reads."""

import json
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from twoaspect_jax.buckets import in_bucket
from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.files import plain_path, write_text
from twoaspect_jax.model.assembly import Weights
from twoaspect_jax.weights import checkpoint_files, checkpoints
from twoaspect_jax.weights.checkpoint_files import checksum, to_disk_names
from twoaspect_jax.weights.checkpoints import FOLDER, Checkpoint

TRIAL = ".trial"
METADATA_BYTES = 8_000_000  # ample for what Orbax writes beside the arrays
FULL_DISK = re.compile("No space left|Disk quota exceeded|MB are free")


class CheckpointWriter:
    """Saves in the background. Keeps the best checkpoint and the latest two.

    Orbax's own manager would delete older checkpoints before a new one has been read back.
    """

    def __init__(self, workdir: Path):
        self._workdir, self._thread = workdir, ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._pending = self._thread.submit(self._write_and_prune, checkpoint)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        failure = f"The earlier checkpoints are kept, but {self._workdir} did not take a new one"
        with _explaining(failure):
            if pending:
                pending.result()

    def close(self) -> None:
        with self._thread:
            self.wait()

    def _write_and_prune(self, checkpoint: Checkpoint) -> None:
        folder = self._workdir / FOLDER
        arrays = {"model": checkpoint.model.weights, "training": checkpoint.training}
        record = checkpoint.model.describe() | {"scores": checkpoint.scores}
        _write(folder / str(checkpoint.step), arrays, record)

        kept = checkpoints.saved_steps(self._workdir)[-2:]
        if scores := checkpoints.saved_scores(self._workdir):
            kept.append(checkpoints.best_of(scores))
        for other in list(folder.iterdir()):
            step = other.name.partition(".orbax-checkpoint-tmp")[0]  # a killed save's has this
            if step.isdigit() and (step != other.name or int(step) not in kept):
                _remove(other)


def check_storage(workdir: Path) -> None:
    """Writes a tiny checkpoint and reads it back, so that no epoch is trained in vain."""
    hint = (
        "Give another --workdir. For a mounted bucket, which may not rename folders, give its "
        "address: --workdir=gs://BUCKET/DIR."
    )
    if in_bucket(workdir):
        hint = "Check that you may write to the bucket, and that the address has none of [ ] * ?."
    with _explaining(f"{workdir} cannot hold checkpoints", hint):
        try:
            _write(workdir / TRIAL / "0", {"model": {"one": np.ones(1)}}, {})
        finally:
            with suppress(OSError):
                _remove(workdir / TRIAL)


def _write(folder: Path, arrays: dict[str, Weights], record: dict[str, Any]) -> None:
    """The checkpoint stays only if it reads back as it was written."""
    record = record | {"checksums": {item: checksum(tree) for item, tree in arrays.items()}}
    items = {item: ocp.args.PyTreeSave(to_disk_names(tree)) for item, tree in arrays.items()}
    size = sum(array.nbytes for tree in arrays.values() for array in tree.values())
    folder.parent.mkdir(parents=True, exist_ok=True)
    _require_space(folder.parent, size + METADATA_BYTES)
    _remove(folder)  # what a save that was cut off left
    try:
        checkpoint_files.writer().save(
            plain_path(folder.parent) / folder.name,
            args=ocp.args.Composite(**items, record=ocp.args.JsonSave(record)),
        )
        checkpoint_files.read_items(folder, list(arrays))
        inventory = checkpoint_files.take_inventory(folder)
        write_text(folder / checkpoint_files.INVENTORY, json.dumps(inventory))
    except Exception:
        with suppress(OSError):
            _remove(folder)
        raise


def _require_space(folder: Path, needed: int) -> None:
    """A write that fails midway leaves TensorStore's threads printing tracebacks."""
    if not in_bucket(folder):
        disk = shutil.disk_usage(folder)
        if disk.total and disk.free < needed:  # some mounts report no size at all
            raise OSError(f"it needs {needed / 1e6:.0f} MB, and {disk.free / 1e6:.0f} MB are free.")


@contextmanager
def _explaining(
    failure: str, hint: str = "Fix that, and run the same command again."
) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each kind of storage has its own
        if FULL_DISK.search(str(error)):
            hint = "Free some space, and run the same command again."
        cause = re.split(r" \[\w+='", one_line(error))[0]  # TensorStore adds its whole state
        raise UserError(f"{failure}: {cause}\n{hint}") from None


def _remove(folder: Path) -> None:
    if folder.exists():
        epath.Path(folder).rmtree()
