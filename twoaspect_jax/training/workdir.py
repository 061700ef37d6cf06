"""A run's folder: its lock, its record and its summary. docs/formats.md lists them."""

import json
import logging
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from twoaspect_jax.buckets import in_bucket, resolved
from twoaspect_jax.config import default_config, flatten
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import write_text
from twoaspect_jax.training import hosts
from twoaspect_jax.training.checkpoint_writer import check_storage
from twoaspect_jax.weights import checkpoints
from twoaspect_jax.weights.checkpoints import Checkpoint
from twoaspect_jax.weights.saved import FORMAT_VERSION, RUN_RECORD, read_run_record

log = logging.getLogger(__name__)

METRICS, SUMMARY, PARAMETERS = "metrics.jsonl", "summary.json", "parameters.txt"
PACKAGES = ("twoaspect-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# These may change between launches. The rows themselves are compared by their digest.
FREE_SETTINGS = {
    *("data.root", "data.image_folders", "eval.batch_size", "train.checkpoint_minutes"),
    *("train.log_every", "train.max_saves", "train.profile_steps", "train.rematerialize"),
}


@contextmanager
def claim(workdir: Path, config: ConfigDict) -> Iterator[None]:
    """Holds the workdir for this run, once it is known to be fit for it."""
    root = Path(config.data.root).expanduser().resolve()
    if config.data.root and Path(resolved(workdir)).is_relative_to(root):
        raise UserError(f"{workdir} is inside the data folder; give a --workdir outside {root}.")
    _check_nothing_is_lost(workdir)
    with _lock(workdir):
        _check_same_settings(workdir, config)
        check_storage(workdir)
        yield


def _check_nothing_is_lost(workdir: Path) -> None:
    """A new run must overwrite neither earlier results, nor files that merely share its names."""
    if (workdir / RUN_RECORD).exists():
        read_run_record(workdir)
        if (workdir / SUMMARY).exists() and not checkpoints.saved_steps(workdir):
            raise UserError(
                f"{workdir} holds a finished run's results but no checkpoint; restore its "
                f"{checkpoints.FOLDER} folder, or give another --workdir."
            )
        return
    for name in (METRICS, SUMMARY, PARAMETERS, checkpoints.FOLDER):
        if (workdir / name).exists():
            raise UserError(f"{workdir} holds {name} but no {RUN_RECORD}; give another --workdir.")


def _lock(workdir: Path) -> AbstractContextManager[Any]:
    """The system frees it however the process ends. A bucket has none; see check_not_taken_over."""
    if in_bucket(workdir):
        return nullcontext()
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(workdir / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another run is using {workdir}; stop it, or give another --workdir."
        ) from None


def check_leader_has_the_run(workdir: Path) -> None:
    """With a workdir on each host's own disk, an earlier launch may have had another leader."""
    latest = hosts.gather(max(hosts.together(lambda: checkpoints.saved_steps(workdir)), default=0))
    leader, holder = next(iter(latest)), max(latest, key=latest.__getitem__)
    if holder != leader:
        raise UserError(
            f"{holder} has {workdir} up to step {latest[holder]}, but {leader} does not see that, "
            "and would train those steps again. Copy the folder there, or move it to storage that "
            "every host shares."
        )


def warn_unless_shared(workdir: Path) -> None:
    """If this leader is left out of a later launch, nothing there can tell that the run exists."""
    if not all(hosts.gather((workdir / RUN_RECORD).exists()).values()):
        log.warning(
            "%s is on the own disk of %s. The run resumes only with that machine as host 0; "
            "a shared folder or a gs:// workdir has no such limit.",
            workdir,
            hosts.name(),
        )


def check_not_taken_over(workdir: Path, record: dict[str, Any]) -> None:
    """Where no lock reaches, as in a bucket or between machines, the newer of two runs goes on."""
    if read_run_record(workdir)["launches"] != record["launches"]:
        raise UserError(f"Another run has started in {workdir}; this one stops without saving.")


def read_config(workdir: Path) -> ConfigDict:
    config = default_config()
    try:
        config.update_from_flattened_dict(read_run_record(workdir)["config"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{workdir / RUN_RECORD} is damaged ({error}); restore it.") from None
    return config


def _check_same_settings(workdir: Path, config: ConfigDict) -> None:
    if not checkpoints.saved_steps(workdir):
        return  # nothing was kept, so nothing can be mixed up
    before, now = flatten(read_config(workdir)), flatten(config)
    before["train.epochs"] = max(before["train.epochs"], now["train.epochs"])  # more is allowed
    asked = before | read_run_record(workdir).get("overruled", {})
    changed = [key for key in before if now[key] not in (before[key], asked[key])]
    changed = [key for key in changed if key not in FREE_SETTINGS]
    if changed:
        lines = "".join(f"  {key}: {before[key]!r} there, {now[key]!r} now\n" for key in changed)
        raise UserError(
            f"{workdir} holds a run with other settings:\n{lines}"
            "Restore them to resume, or give another --workdir."
        )


def record_launch(
    workdir: Path, config: ConfigDict, data_digest: str, start: Checkpoint
) -> dict[str, Any]:
    earlier: dict[str, Any] = {"data_digest": data_digest, "launches": []}
    if start.step:
        earlier = read_run_record(workdir)
    if earlier["data_digest"] != data_digest:
        raise UserError(
            f"The rows or labels in data.root are not those that {workdir} was trained on; "
            "restore them to resume, or give another --workdir."
        )
    launch = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "step": start.step,
        "versions": {"python": platform.python_version()}
        | {p: metadata.version(p) for p in PACKAGES},
        "devices": [device.device_kind for device in jax.devices()],
        "hosts": jax.process_count(),
    }
    # Pretrained weights overrule the config. Its own values are kept, so the same command resumes.
    asked, own = flatten(config), {f"model.{k}": v for k, v in start.model.spec.settings().items()}
    overruled = {key: asked[key] for key in own if asked[key] != own[key]}
    settings = asked | own
    if config.data.root:  # so that a report finds the data from anywhere
        settings["data.root"] = str(Path(config.data.root).expanduser().resolve())
    record = {
        "format_version": FORMAT_VERSION,
        "config": settings,
        "overruled": earlier.get("overruled", {}) | overruled,
        "data_digest": data_digest,
        "launches": [*earlier["launches"], launch],
    }
    write_text(workdir / RUN_RECORD, json.dumps(record, indent=2) + "\n")
    return record


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """Every whole line: a run that was killed may have left half of one."""
    path = workdir / METRICS
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def write_summary(workdir: Path) -> dict[str, Any]:
    """The best epoch's scores, with the last epoch's beside them."""
    scores, best = checkpoints.saved_scores(workdir), checkpoints.best_step(workdir)
    summary = scores[best] | {"step": best, "last": scores[max(scores)]}
    write_text(workdir / SUMMARY, json.dumps(summary, indent=2) + "\n")
    return summary
