"""Follows the steps from a little behind, so that the host never waits for the newest."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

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
        schedule: Callable[[int], Any],
        metrics: MetricsLog | None,
    ):
        self._steps_per_epoch, self._batch_size = steps_per_epoch, batch_size
        self._schedule, self._metrics = schedule, metrics
        self._pending: deque[tuple[int, Outcome, Any]] = deque()
        self._logged = steps.start, time.monotonic()
        self._skipped_in_a_row = 0
        self.bar = tqdm(
            desc="Training",
            initial=steps.start * batch_size,
            total=steps.stop * batch_size,
            unit=" frames",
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

    def follow(self, step: int, outcome: Outcome, losses: Any | None) -> None:
        """`losses` are the totals since they were last given, at steps that are to be logged."""
        figures = losses and losses.compute() | {"learning_rate": self._schedule(step - 1)}
        if figures and outcome.loss_scale is not None:
            figures["loss_scale"] = outcome.loss_scale
        self._pending.append((step, outcome, figures))
        self.catch_up(STEPS_AHEAD)

    def catch_up(self, lag: int = 0) -> None:
        while len(self._pending) > lag:
            step, outcome, figures = self._pending.popleft()
            self._skipped_in_a_row = 0 if outcome.taken else self._skipped_in_a_row + 1
            # In float16, a lone overflow is how the loss scale finds its ceiling.
            if self._skipped_in_a_row == (1 if outcome.loss_scale is None else 2):
                log.warning("Step %d was skipped: its loss or gradient is not finite.", step)
            self.bar.update(self._batch_size)
            if figures:
                self._log(step, {name: float(value) for name, value in figures.items()})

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
