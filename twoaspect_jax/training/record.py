"""Writes run.json and summary.json, and holds a run that resumes to what the first says."""

import json
import platform
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from twoaspect_jax.config import as_recorded
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import write_text
from twoaspect_jax.settings import SETTINGS
from twoaspect_jax.versions import FORMAT_VERSION
from twoaspect_jax.weights import checkpoints
from twoaspect_jax.weights.checkpoints import Checkpoint
from twoaspect_jax.workdir import RUN_RECORD, SUMMARY, read_run_record

PACKAGES = ("twoaspect-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def check_same_settings(workdir: Path, config: ConfigDict) -> None:
    now = as_recorded(config)
    if not checkpoints.saved_steps(workdir):
        return  # nothing was kept, so nothing can be mixed up
    record = read_run_record(workdir)
    before = record["config"]
    asked_before = before | record["overruled"]
    may_change = {name for name, setting in SETTINGS.items() if setting.may_change}
    if isinstance(before["train.epochs"], int) and now["train.epochs"] > before["train.epochs"]:
        may_change.add("train.epochs")
    lines = []
    for name in before | now:
        there, asked, here = (_shown(settings, name) for settings in (before, asked_before, now))
        if here not in (there, asked) and name not in may_change:
            lines.append(f"  {name}: {there} there, {here} now\n")
    if lines:
        raise UserError(
            f"{workdir} holds a run with other settings:\n{''.join(lines)}"
            "Restore them to resume, or give another --workdir."
        )


def _shown(settings: dict[str, Any], name: str) -> str:
    """As text that is equal for equal values: 1 and 1.0, or two NaNs."""
    if name not in settings:
        return "absent"
    value = settings[name]
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def check_same_data(workdir: Path, data_digest: str) -> None:
    if read_run_record(workdir)["data_digest"] != data_digest:
        raise UserError(
            f"The rows or labels in data.root are not those that {workdir} was trained on; "
            "restore them to resume, or give another --workdir."
        )


def record_launch(
    workdir: Path, config: ConfigDict, data_digest: str, start: Checkpoint
) -> dict[str, Any]:
    earlier = read_run_record(workdir) if start.step else {"overruled": {}, "launches": []}
    versions = {package: metadata.version(package) for package in PACKAGES}
    launch = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "step": start.step,
        "versions": {"python": platform.python_version(), **versions},
        "devices": [device.device_kind for device in jax.devices()],
        "hosts": jax.process_count(),
    }
    # Pretrained weights overrule the config. Its own values are kept, so the same command resumes.
    asked = as_recorded(config)
    used = {f"model.{name}": value for name, value in start.model.spec.settings().items()}
    overruled = {name: asked[name] for name in used if asked[name] != used[name]}
    if config.data.root:  # so that a report finds the data from anywhere
        used["data.root"] = str(Path(config.data.root).expanduser().resolve())
    record = {
        "format_version": FORMAT_VERSION,
        "config": asked | used,
        "overruled": earlier["overruled"] | overruled,
        "data_digest": data_digest,
        "launches": [*earlier["launches"], launch],
    }
    write_text(workdir / RUN_RECORD, json.dumps(record, indent=2) + "\n")
    return record


def write_summary(workdir: Path) -> dict[str, Any]:
    """The best epoch's scores, with the last epoch's beside them."""
    scores, best = checkpoints.saved_scores(workdir), checkpoints.best_step(workdir)
    summary = scores[best] | {"step": best, "last": scores[max(scores)]}
    write_text(workdir / SUMMARY, json.dumps(summary, indent=2) + "\n")
    return summary
