"""Measurements of whole training runs, made from outside through the command that users type."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from twoaspect_jax.data.annotations import HEADER
from twoaspect_jax.data.folder import ANNOTATION_FILES, IMAGE_FOLDER
from twoaspect_jax.workdir import read_metrics

REAL_ROWS = 142_333
VIDEO_ROWS = 500


def _train(flags: list[str], workdir: Path, until: str | None = None) -> tuple[float, int]:
    """Seconds and peak host memory, to the end or to the first line of the log that has `until`."""
    command = [sys.executable, "-m", "twoaspect_jax.main", "--config=mtl", f"--workdir={workdir}"]
    command += ["--config.model.weights=none", "--config.data.keep_partial_labels", *flags]
    start, log = time.perf_counter(), ""
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as run:
        for line in run.stderr or ():
            log = (log + line)[-2000:]
            if until and until in line:
                run.kill()
                break
        seconds = time.perf_counter() - start
        _, status, usage = os.wait4(run.pid, 0)
    if status and not (until and until in log):
        sys.exit(f"Training failed:\n{log}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def from_data_set(
    root: Path, scratch: Path, backbone: str, frames: int, steps: int
) -> dict[str, float]:
    """Start-up with a cold and a warm compilation cache, and frames/s with everything included."""
    settings = {"data.root": root, "model.backbone": backbone, "train.batch_size": frames}
    settings |= {
        "train.epochs": 1,
        "train.steps_per_epoch": steps,
        "train.log_every": max(steps // 10, 1),
    }
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    cold, warm = (_train(flags, scratch / "start", "Compiled the train step")[0] for _ in range(2))
    _train(flags, scratch / "run")
    rates = [r["frames_per_second"] for r in read_metrics(scratch / "run") if r["split"] == "train"]
    return {
        "cold_start_seconds": cold,
        "warm_start_seconds": warm,
        "frames_per_second": median(rates[1:]),
    }


def linked_folder(drawn: Path, root: Path, counts: dict[str, int]) -> Path:
    """A data folder with this many rows in each split, whose images are links to drawn faces."""
    originals = sorted(drawn.rglob("*.jpg"))
    for split, count in counts.items():
        lines = [HEADER]
        for row in range(count):
            image = f"{split}-{row // VIDEO_ROWS}/{row % VIDEO_ROWS:05d}.jpg"
            (root / IMAGE_FOLDER / image).parent.mkdir(parents=True, exist_ok=True)
            (root / IMAGE_FOLDER / image).hardlink_to(originals[row % len(originals)])
            lines.append(f"{image},{row % 3 / 4},{row % 5 / -8},{row % 8}" + f",{row % 2}" * 12)
        (root / ANNOTATION_FILES[split][0]).write_text("\n".join(lines))
    return root


def preparation(drawn: Path, scratch: Path, rows: int) -> dict[str, float]:
    """From the command's start until `rows` images are checked and packed."""
    root = linked_folder(drawn, scratch / f"rows-{rows}", {"training": rows, "validation": 10})
    flags = [f"--config.data.root={root}", "--config.model.backbone=tiny"]
    seconds, memory = _train(flags, scratch / f"prepare-{rows}", "training rows")
    return {"rows": rows, "seconds": seconds, "peak_memory": memory}
