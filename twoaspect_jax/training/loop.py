"""A training run from its config to its summary."""

import logging
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from clu import parameter_overview
from ml_collections import ConfigDict

from twoaspect_jax.buckets import locate
from twoaspect_jax.config import check_config
from twoaspect_jax.data.clips import ClipSampler
from twoaspect_jax.devices import check_host_memory, explain_out_of_memory, shardings
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import PathLike, plain_path, write_text
from twoaspect_jax.labels import LABEL_NAMES
from twoaspect_jax.stopping import Interrupted, stop_requests
from twoaspect_jax.training import hosts, inputs, workdir
from twoaspect_jax.training.losses import ClassWeights
from twoaspect_jax.training.metrics_log import MetricsLog
from twoaspect_jax.training.progress import PATIENCE, Progress
from twoaspect_jax.training.saving import Saver, default_max_saves
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.training.state import TrainState
from twoaspect_jax.training.step import Losses, learning_rate_schedule, make_train_step
from twoaspect_jax.training.validation import validate
from twoaspect_jax.weights.checkpoints import Checkpoint, latest_checkpoint
from twoaspect_jax.weights.saved import SavedModel

log = logging.getLogger(__name__)

UNPROFILED_STEPS = 3  # compilation and warm-up stay out of a trace


def train_and_evaluate(config: ConfigDict, folder: PathLike) -> dict[str, Any]:
    """Trains, or goes on from the folder's latest checkpoint. Gives the summary."""
    check_config(config, jax.device_count())
    hosts.check_equal_devices()
    path = hosts.together(lambda: locate(folder))
    hosts.together(lambda: inputs.data_root(config.data))  # without data, make no workdir
    with ExitStack() as held:
        hosts.from_leader(lambda: held.enter_context(workdir.claim(path, config)))
        workdir.check_leader_has_the_run(path)
        mend = "lower train.batch_size or set train.rematerialize=True"
        with explain_out_of_memory(mend):
            Run(config, path).train()
        return hosts.from_leader(lambda: workdir.write_summary(path))


class Run:
    def __init__(self, config: ConfigDict, folder: Path):
        self.config, self.folder = config, folder
        data, train = config.data, config.train
        self.training, self.validation = hosts.together(lambda: inputs.load_data(data))
        self.digest = inputs.digest(self.training, self.validation)
        inputs.check_same_on_every_host(self.digest)
        rows = self.training.rows
        self.sampler = ClipSampler(
            rows, train.batch_size, data.clip_length, config.seed, data.balance
        )
        self.steps_per_epoch = train.steps_per_epoch or self.sampler.steps_per_pass

        start = hosts.from_leader(self._find_start)
        self.spec = start.model.spec
        learnt = inputs.labels_learnt(rows, config.loss).union(start.model.trained)
        self.trained = tuple(name for name in LABEL_NAMES if name in learnt)
        inputs.check_can_score(self.validation.rows, self.trained)
        self.steps = range(start.step, train.epochs * self.steps_per_epoch)
        self.copied, self.by_frame = shardings(jax.devices())
        state = TrainState.create(
            self.spec, start.model.weights, config.model.freeze_backbone, train.average_decay > 0
        )
        self.state = self._to_devices(state.restore(start.training) if start.step else state)
        hosts.from_leader(partial(self._record_launch, start))
        workdir.warn_unless_shared(folder)

        weights = ClassWeights()
        if config.loss.class_weights:
            weights = ClassWeights.from_labels(rows.labels, self.sampler.exposure())
        self.train_step = make_train_step(
            self.spec, config, weights, self.steps.stop, jax.devices()
        )
        self.metrics: MetricsLog | None = None  # the leader alone has one, and a saver

    def _find_start(self) -> Checkpoint:
        return latest_checkpoint(self.folder) or Checkpoint(0, initial_model(self.config), {})

    def _record_launch(self, start: Checkpoint) -> None:
        self.record = workdir.record_launch(self.folder, self.config, self.digest, start)
        overview = parameter_overview.get_parameter_overview(
            start.model.weights, include_stats=False
        )
        write_text(self.folder / workdir.PARAMETERS, overview + "\n")
        log.info(
            "%s: %s training rows, %s validation rows, %d x %s, %s.",
            self.folder,
            *(f"{len(split.rows):,}" for split in (self.training, self.validation)),
            jax.device_count(),
            jax.devices()[0].device_kind,
            f"resuming after step {start.step}" if start.step else "a new run",
        )

    def _to_devices(self, tree: Any) -> Any:
        # Copies, because a step overwrites its state, and a CPU device would share NumPy's memory.
        return jax.make_array_from_process_local_data(self.copied, jax.tree.map(np.array, tree))

    def train(self) -> None:
        if not self.steps:
            return
        train = self.config.train
        with ExitStack() as held:
            stop_asked = held.enter_context(stop_requests())
            hosts.from_leader(lambda: self._open_outputs(held))
            schedule = jax.jit(learning_rate_schedule(train.learning_rate, self.steps.stop))
            progress = Progress(
                self.steps, self.steps_per_epoch, train.batch_size, schedule, self.metrics
            )
            held.callback(progress.bar.close)
            saved_at = time.monotonic()
            for step in held.enter_context(closing(self._take_steps(progress))):
                epoch_ends = step % self.steps_per_epoch == 0
                # Agreeing makes hosts wait for each other, so several do it only now and then.
                if jax.process_count() > 1 and step % train.log_every and not epoch_ends:
                    continue
                due = time.monotonic() - saved_at > 60 * train.checkpoint_minutes
                stop, due = hosts.on_any_host(stop_asked.is_set(), due)
                if epoch_ends or due or stop or progress.diverged:
                    checkpoint = self._checkpoint(step, progress)
                    last = stop or progress.diverged or step == self.steps.stop
                    hosts.from_leader(partial(self._save, checkpoint, last))
                    saved_at = time.monotonic()
                if progress.diverged:
                    raise UserError(
                        f"The loss was not finite for {PATIENCE} steps in a row. The last good "
                        f"state is kept in {self.folder}; start a run with a lower "
                        "train.learning_rate, or with train.precision=float32."
                    )
                if stop and step < self.steps.stop:
                    raise Interrupted(
                        f"Stopped after step {step}; the same command goes on from there."
                    )

    def _open_outputs(self, held: ExitStack) -> None:
        (self.folder / workdir.SUMMARY).unlink(missing_ok=True)  # a shorter run's
        size = sum(array.nbytes for array in jax.tree.leaves(self.state))
        max_saves = self.config.train.max_saves or default_max_saves(self.folder, size)
        self.metrics = held.enter_context(closing(MetricsLog(self.folder, self.steps)))
        self.saver = held.enter_context(closing(Saver(self.folder, self.steps, max_saves)))

    def _take_steps(self, progress: Progress) -> Generator[int, None, None]:
        """Yields each step's number once it is queued on the devices."""
        train = self.config.train
        no_losses = losses = self._to_devices(Losses.empty())
        key = self._to_devices(jax.random.PRNGKey(self.config.seed))
        batches = inputs.batches(self.training, self.sampler, self.steps, self.by_frame)
        first_traced = min(self.steps.start + UNPROFILED_STEPS, self.steps.stop - 1)
        with closing(batches), ExitStack() as trace:
            for step, batch in enumerate(batches, self.steps.start + 1):
                if step == self.steps.start + 1:
                    compiled = self.train_step.lower(self.state, losses, batch, key).compile()
                    check_host_memory(compiled)
                    progress.begin()
                if train.profile_steps and step == first_traced + 1 and self.metrics:
                    trace.enter_context(jax.profiler.trace(plain_path(self.metrics.tensorboard)))
                self.state, losses, outcome = compiled(self.state, losses, batch, key)
                logs = step % train.log_every == 0 or step % self.steps_per_epoch == 0
                progress.follow(step, outcome, losses if logs else None)
                losses = no_losses if logs else losses
                if train.profile_steps and step == first_traced + train.profile_steps:
                    progress.catch_up()
                    trace.close()
                yield step

    def _checkpoint(self, step: int, progress: Progress) -> Checkpoint:
        """At an epoch's end, the model is validated first."""
        progress.catch_up()
        state = jax.tree.map(np.array, jax.device_get(self.state))
        mirror, precision = self.config.eval.mirror, self.config.train.precision
        model = SavedModel(
            self.spec, state.model_weights, mirror=mirror, precision=precision, trained=self.trained
        )
        scores = None
        if step % self.steps_per_epoch == 0:
            model, scores = validate(model, self.validation, self.config)
            scores |= {"epoch": step // self.steps_per_epoch, "skipped_steps": int(state.skipped)}
            progress.log_validation(step, scores)
        return Checkpoint(step, model, state.training_arrays(), scores)

    def _save(self, checkpoint: Checkpoint, last: bool) -> None:
        assert self.metrics
        workdir.check_not_taken_over(self.folder, self.record)
        self.metrics.publish(last)
        self.saver.offer(checkpoint, last)
