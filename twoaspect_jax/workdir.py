"""The plain files of a workdir, and how to read them. docs/formats.md says what each holds."""

import json
from pathlib import Path
from typing import Any

from twoaspect_jax.errors import UserError
from twoaspect_jax.settings import DEFAULTS
from twoaspect_jax.versions import read_json

RUN_RECORD = "run.json"  # what makes a folder a workdir
METRICS, SUMMARY, PARAMETERS = "metrics.jsonl", "summary.json", "parameters.txt"
RECORD_FIELDS = {"config": dict, "overruled": dict, "data_digest": str, "launches": list}


def read_run_record(workdir: Path) -> dict[str, Any]:
    """Its "config" has every setting by dotted name; those newer than the run, at their default."""
    path = workdir / RUN_RECORD
    if not path.exists():
        raise UserError(f"{workdir} has no {RUN_RECORD}; name the workdir of a training run.")
    record = read_json(path)
    if record.get("format_version") == 1:  # its configs said 224 where today's leave the size open
        record["overruled"] = {"model.image_size": 0}
    for name, kind in RECORD_FIELDS.items():
        if not isinstance(record.get(name), kind):
            raise UserError(f"{path} lacks {name!r}: it is damaged, or another program's.")
    return record | {"config": DEFAULTS | record["config"]}


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """Every whole line: a run that was killed may have left half of one."""
    path = workdir / METRICS
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]
