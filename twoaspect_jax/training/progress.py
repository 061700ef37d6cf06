"""Follows the steps from a little behind, so that the host never waits for the newest."""

import logging
import math
import time
from collections import deque
from typing import Any

import jax
import numpy as np

from twoaspect_jax.progress import progress_bar
from twoaspect_jax.scoring.metrics import HEADLINE
from twoaspect_jax.training import hosts
from twoaspect_jax.training.metrics_log import MetricsLog
from twoaspect_jax.training.step import Outcome

log = logging.getLogger(__name__)

STEPS_AHEAD = 2  # queued on the device while the host reads an older one's results
PATIENCE = 20  # steps in a row that may be skipped; each halves float16's loss scale


class Progress:
    """Shows frames/s and time left, logs the losses, and counts steps that were not finite."""

    def __init__(
        self,
        steps: range,
        steps_per_epoch: int,
        batch_size: int,
        metrics: MetricsLog | None,
    ):
        self._steps_per_epoch, self._batch_size = steps_per_epoch, batch_size
        self._metrics = metrics
        self._pending: deque[tuple[int, Outcome, bool]] = deque()
        self._unlogged: list[Outcome] = []
        self._logged = steps.start, time.monotonic()
        self._skipped_in_a_row = 0
        self.bar = progress_bar(
            "Training",
            "frames",
            initial=steps.start * batch_size,
            total=steps.stop * batch_size,
            mininterval=1,
            smoothing=0.05,
            disable=not hosts.is_leader(),
        )

    @property
    def diverged(self) -> bool:
        return self._skipped_in_a_row >= PATIENCE

    def begin(self) -> None:
        """Restarts the clocks, so that compilation does not count against frames/s."""
        self.bar.unpause()
        self.bar.clear()
        log.info("Compiled the train step in %.0f s.", time.monotonic() - self._logged[1])
        self._logged = self._logged[0], time.monotonic()

    def follow(self, step: int, outcome: Outcome, logged: bool) -> None:
        """A `logged` step gets the mean losses of the steps since the last such one."""
        jax.copy_to_host_async(outcome)
        self._pending.append((step, outcome, logged))
        self.catch_up(STEPS_AHEAD)

    def catch_up(self, lag: int = 0) -> None:
        while len(self._pending) > lag:
            step, outcome, logged = self._pending.popleft()
            outcome = jax.device_get(outcome)
            self._skipped_in_a_row = 0 if outcome.taken else self._skipped_in_a_row + 1
            # In float16, a lone overflow is how the loss scale finds its ceiling.
            if self._skipped_in_a_row == (1 if outcome.loss_scale is None else 2):
                log.warning("Step %d was skipped: its loss or gradient is not finite.", step)
            self.bar.update(self._batch_size)
            self._unlogged.append(outcome)
            if logged:
                self._log(step, _figures(self._unlogged))
                self._unlogged = []

    def log_validation(self, step: int, scores: dict[str, Any]) -> None:
        figures = {name: scores[name] for name in (*HEADLINE, "accuracy_expression")}
        shown = [f"{name} {value:.3f}" for name, value in figures.items() if value is not None]
        self.bar.clear()
        log.info("Epoch %d: %s", scores["epoch"], ", ".join(shown))
        if self._metrics:
            figures["skipped_steps"] = scores["skipped_steps"]
            self._metrics.write("validation", step, scores["epoch"], figures)

    def _log(self, step: int, figures: dict[str, float]) -> None:
        (last_step, last_time), now = self._logged, time.monotonic()
        self._logged = step, now
        figures["frames_per_second"] = (step - last_step) * self._batch_size / (now - last_time)
        epoch = step / self._steps_per_epoch
        self.bar.set_postfix(epoch=math.ceil(epoch), loss=f"{figures['loss']:.3f}", refresh=False)
        if self._metrics:
            finite = {
                name: value if math.isfinite(value) else None for name, value in figures.items()
            }
            self._metrics.write("train", step, epoch, finite)


def _figures(outcomes: list[Outcome]) -> dict[str, float]:
    """The mean losses of the steps that were taken, and the last step's rate and loss scale."""
    last, taken = outcomes[-1], [outcome for outcome in outcomes if outcome.taken]

    def mean(losses: list[Any]) -> float:
        return float(np.mean(losses)) if losses else math.nan

    figures = {"loss": mean([outcome.loss for outcome in taken])}
    for name in last.terms:
        figures[f"loss_{name}"] = mean([outcome.terms[name] for outcome in taken])
    figures["learning_rate"] = float(last.learning_rate)
    if last.loss_scale is not None:
        figures["loss_scale"] = float(last.loss_scale)
    return figures
