"""A run's figures as it goes: metrics.jsonl, and the same as TensorBoard's events."""

import json
import shutil
import tempfile
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from twoaspect_jax.buckets import in_bucket
from twoaspect_jax.files import plain_path, write_text
from twoaspect_jax.workdir import METRICS, read_metrics


class MetricsLog:
    """A bucket's files cannot grow, so its logs are kept on this host until they are published."""

    def __init__(self, workdir: Path, steps: range):
        """Forgets what was logged after the checkpoint that `steps` go on from."""
        self._workdir, self._first_step = workdir, steps.start
        self._folder = Path(tempfile.mkdtemp()) if in_bucket(workdir) else workdir
        self._published: dict[Path, int] = {}  # each file's size then
        self._tensorboard = self._folder / "tensorboard"
        self._tensorboard.mkdir(exist_ok=True)
        kept = [record for record in read_metrics(workdir) if record["step"] <= steps.start]
        write_text(self._folder / METRICS, "".join(json.dumps(record) + "\n" for record in kept))

    @cached_property
    def _events(self) -> Any:
        import tensorboardX  # late, because it imports PyTorch wherever that is installed

        return tensorboardX.SummaryWriter(str(self._tensorboard), purge_step=self._first_step + 1)

    def write(self, split: str, step: int, epoch: float, figures: dict[str, Any]) -> None:
        with (self._folder / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"split": split, "step": step, "epoch": epoch, **figures}) + "\n")
        for name, value in figures.items():
            if value is not None:
                self._events.add_scalar(f"{split}/{name}", value, step)

    def profile(self) -> AbstractContextManager[Any]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # it would slow the very steps that are measured
        return jax.profiler.trace(plain_path(self._tensorboard), profiler_options=options)

    def publish(self, last: bool) -> None:
        if not in_bucket(self._workdir):
            return
        if last:  # until then, the newest events may still be in the writer's queue
            self._end_events()
        elif "_events" in vars(self):
            self._events.flush()
        for file in self._folder.rglob("*"):
            if file.is_file() and self._published.get(file) != file.stat().st_size:
                content = file.read_bytes()
                (self._workdir / file.relative_to(self._folder).as_posix()).write_bytes(content)
                self._published[file] = len(content)

    def close(self) -> None:
        self._end_events()
        if in_bucket(self._workdir):
            shutil.rmtree(self._folder)

    def _end_events(self) -> None:
        if "_events" in vars(self):
            self._events.close()
