"""A run's folder: its lock, its record, its logs and its summary. docs/formats.md lists them."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from twoaspect_jax.config import default_config, flatten
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import write_text
from twoaspect_jax.weights import checkpoints
from twoaspect_jax.weights.loading import RUN_RECORD
from twoaspect_jax.weights.saved import FORMAT_VERSION, read_json

METRICS, SUMMARY = "metrics.jsonl", "summary.json"
PACKAGES = ("twoaspect-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# These may change between launches. The rows themselves are compared by their digest.
FREE_SETTINGS = {
    *("data.root", "data.image_folders", "eval.batch_size", "train.checkpoint_minutes"),
    *("train.log_every", "train.profile_steps", "train.rematerialize"),
}


@contextmanager
def claim(workdir: Path, config: ConfigDict) -> Iterator[None]:
    """Holds the workdir for this run. The system frees the lock however the process ends."""
    root = Path(config.data.root).expanduser().resolve()
    if config.data.root and workdir.resolve().is_relative_to(root):
        raise UserError(f"{workdir} is inside the data folder; give a --workdir outside {root}.")
    for name in (METRICS, SUMMARY, checkpoints.FOLDER):
        if (workdir / name).exists() and not (workdir / RUN_RECORD).exists():
            raise UserError(f"{workdir} holds {name} but no {RUN_RECORD}; give another --workdir.")
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(workdir / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another run is using {workdir}; stop it, or give another --workdir."
        ) from None
    with lock:
        _check_same_settings(workdir, config)
        yield


def read_config(workdir: Path) -> ConfigDict:
    if not (workdir / RUN_RECORD).is_file():
        raise UserError(f"{workdir} has no {RUN_RECORD}; name the workdir of a training run.")
    config = default_config()
    config.update_from_flattened_dict(read_json(workdir / RUN_RECORD)["config"])
    return config


def _check_same_settings(workdir: Path, config: ConfigDict) -> None:
    if not checkpoints.saved_steps(workdir):
        return  # nothing was kept, so nothing can be mixed up
    before, now = flatten(read_config(workdir)), flatten(config)
    before["train.epochs"] = max(before["train.epochs"], now["train.epochs"])  # more is allowed
    changed = [key for key in before if key not in FREE_SETTINGS and before[key] != now[key]]
    if changed:
        lines = "".join(f"  {key}: {before[key]!r} there, {now[key]!r} now\n" for key in changed)
        raise UserError(
            f"{workdir} holds a run with other settings:\n{lines}"
            "Restore them to resume, or give another --workdir."
        )


def record_launch(workdir: Path, config: ConfigDict, data_digest: str, step: int) -> None:
    path = workdir / RUN_RECORD
    earlier = read_json(path) if step else {"data_digest": data_digest, "launches": []}
    if earlier["data_digest"] != data_digest:
        raise UserError(
            f"The rows or labels in data.root are not those that {workdir} was trained on; "
            "restore them to resume, or give another --workdir."
        )
    launch = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "versions": {"python": platform.python_version()}
        | {p: metadata.version(p) for p in PACKAGES},
        "devices": [device.device_kind for device in jax.devices()],
        "hosts": jax.process_count(),
    }
    settings = flatten(config)
    if config.data.root:  # so that a report finds the data from anywhere
        settings["data.root"] = str(Path(config.data.root).expanduser().resolve())
    record = {
        "format_version": FORMAT_VERSION,
        "config": settings,
        "data_digest": data_digest,
        "launches": [*earlier["launches"], launch],
    }
    write_text(path, json.dumps(record, indent=2) + "\n")


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """Every whole line: a run that was killed may have left half of one."""
    path = workdir / METRICS
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


class MetricsLog:
    """Writes each record to metrics.jsonl and to TensorBoard."""

    def __init__(self, workdir: Path, steps: range):
        """Forgets what was logged after the checkpoint that `steps` go on from."""
        self._workdir, self._first_step = workdir, steps.start
        kept = [record for record in read_metrics(workdir) if record["step"] <= steps.start]
        write_text(workdir / METRICS, "".join(json.dumps(record) + "\n" for record in kept))

    @cached_property
    def _events(self) -> Any:
        import tensorboardX  # late, because it imports PyTorch wherever that is installed

        folder = self._workdir / "tensorboard"
        return tensorboardX.SummaryWriter(str(folder), purge_step=self._first_step + 1)

    def write(self, split: str, step: int, epoch: float, figures: dict[str, Any]) -> None:
        with (self._workdir / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"split": split, "step": step, "epoch": epoch, **figures}) + "\n")
        for name, value in figures.items():
            if value is not None:
                self._events.add_scalar(f"{split}/{name}", value, step)

    def close(self) -> None:
        if "_events" in vars(self):
            self._events.close()


def write_summary(workdir: Path) -> dict[str, Any]:
    """The best epoch's scores, with the last epoch's beside them."""
    scores, best = checkpoints.saved_scores(workdir), checkpoints.best_step(workdir)
    summary = scores[best] | {"step": best, "last": scores[max(scores)]}
    write_text(workdir / SUMMARY, json.dumps(summary, indent=2) + "\n")
    return summary
