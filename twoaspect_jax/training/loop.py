"""A training run from its config to its summary."""

import dataclasses
import logging
import math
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

from twoaspect_jax import workdir
from twoaspect_jax.buckets import locate
from twoaspect_jax.config import flatten
from twoaspect_jax.data import splits
from twoaspect_jax.data.clips import ClipSampler
from twoaspect_jax.data.decoded import faces_that_fit
from twoaspect_jax.devices import explain_out_of_memory, on_accelerator, shardings
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import PathLike, write_text
from twoaspect_jax.memory import host_memory
from twoaspect_jax.settings import check_settings
from twoaspect_jax.stopping import Interrupted, stop_requests
from twoaspect_jax.training import claim, hosts, record
from twoaspect_jax.training.batches import load_batches
from twoaspect_jax.training.frozen import StoredFeatures
from twoaspect_jax.training.losses import balanced_weights
from twoaspect_jax.training.metrics_log import MetricsLog
from twoaspect_jax.training.progress import PATIENCE, Progress
from twoaspect_jax.training.saving import Saver, default_max_saves
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.training.state import TrainState
from twoaspect_jax.training.step import TrainStep, compile_step
from twoaspect_jax.training.validation import check_can_score, labels_learnt, validate
from twoaspect_jax.weights.checkpoints import Checkpoint, latest_checkpoint
from twoaspect_jax.weights.saved import SavedModel

log = logging.getLogger(__name__)

UNPROFILED_STEPS = 3  # compilation and warm-up stay out of a trace


def train_and_evaluate(config: ConfigDict, folder: PathLike) -> dict[str, Any]:
    """Trains, or goes on from the folder's latest checkpoint. Gives the summary."""
    check_settings(flatten(config), jax.device_count())
    hosts.check_equal_devices()
    path = hosts.together(lambda: locate(folder))
    hosts.together(lambda: splits.data_root(config.data))  # without data, make no workdir
    with ExitStack() as held:
        hosts.from_leader(lambda: held.enter_context(claim.claim(path, config)))
        claim.check_leader_has_the_run(path)
        with explain_out_of_memory("lower train.batch_size or set train.rematerialize=True"):
            Run(config, path).train()
        return hosts.from_leader(lambda: record.write_summary(path))


def steps_per_epoch(train: ConfigDict, rows: int) -> int:
    frames = train.epoch_scale * math.sqrt(rows) if train.epoch_scale else rows
    return train.steps_per_epoch or math.ceil(frames / train.batch_size)


class Run:
    """One launch of a training run. Every host makes one, and the leader's writes the workdir."""

    def __init__(self, config: ConfigDict, folder: Path):
        self.config, self.folder = config, folder
        data, train = config.data, config.train
        self.training, self.validation = hosts.together(lambda: splits.load_data(data))
        if on_accelerator():  # beside a CPU's step, decoding costs nothing
            room = faces_that_fit(data.decoded_gb * 1e9, host_memory())
            self.validation = self.validation.keeping_decoded(room)
            self.training = self.training.keeping_decoded(room - len(self.validation.rows))
        rows = self.training.rows
        self.digest = splits.digest(rows, self.validation.rows)
        hosts.check_equal_data(self.digest)
        self.sampler = ClipSampler(
            rows, train.batch_size, data.clip_length, config.seed, data.balance
        )
        self.steps_per_epoch = steps_per_epoch(train, len(rows))

        start = hosts.from_leader(self._find_start)
        self.spec = start.model.spec
        self.drawn = not data.root and (start.model.drawn or not start.model.trained)
        self.steps = range(start.step, train.epochs * self.steps_per_epoch)
        weights = {}
        if config.loss.class_weights:
            balanced = balanced_weights(rows.labels, rows.label_set, self.sampler.exposure())
            weights = {task: w**config.loss.class_weight_power for task, w in balanced.items()}
        self.train_step = TrainStep(self.spec, config, weights, self.steps.stop, jax.devices())

        self.replicated, self.sharded = shardings(jax.devices())
        state = TrainState.create(self.spec, start.model.weights, config, self.train_step.optimizer)
        self.state = self._to_devices(state.restore(start.training) if start.step else state)
        self.stored = None
        if config.model.freeze_backbone and train.store_features:
            data = self.training, self.validation, self.sampler
            self.stored = StoredFeatures(start.model, config, *data)
        self.stored_training = self.stored if self.stored and self.stored.serves_training else None
        maps = self.stored_training and self.stored_training.store
        self.lowered = self.train_step.lower(self.state, maps)
        self.trained = self._labels_trained(start.model.trained)
        check_can_score(self.validation.rows, self.trained)
        hosts.from_leader(partial(self._record_launch, start))
        claim.warn_unless_shared(folder)
        self.metrics: MetricsLog | None = None  # the leader alone has one, and a saver

    def _find_start(self) -> Checkpoint:
        if checkpoint := latest_checkpoint(self.folder):
            record.check_same_data(self.folder, self.digest)
            return checkpoint
        model = initial_model(self.config, self.training.rows.label_set, self.training)
        return Checkpoint(0, model, {})

    def _labels_trained(self, inherited: tuple[str, ...]) -> tuple[str, ...]:
        """Tracing has told which tasks the loss has a term for."""
        _, outcome = self.lowered.out_info
        label_set = self.spec.label_set
        tasks = [t for t in label_set.tasks if t in outcome.terms and self.config.loss[t]]
        learnt = labels_learnt(self.training.rows, tasks).union(inherited)
        return tuple(name for name in label_set.label_names if name in learnt)

    def _record_launch(self, start: Checkpoint) -> None:
        self.record = record.record_launch(self.folder, self.config, self.digest, start)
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
        copies = jax.tree.map(np.array, tree)
        return jax.make_array_from_process_local_data(self.replicated, copies)

    def train(self) -> None:
        if not self.steps:
            return
        train = self.config.train
        if self.stored:
            hosts.together(partial(self.stored.fill, self.steps))
        with ExitStack() as held:
            stop_asked = held.enter_context(stop_requests())
            hosts.from_leader(lambda: self._open_outputs(held))
            progress = Progress(self.steps, self.steps_per_epoch, train.batch_size, self.metrics)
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
        train = self.config.train
        max_saves = train.max_saves or default_max_saves(self.folder, size)
        pause = min(train.save_pause_seconds, 60 * train.checkpoint_minutes)
        self.metrics = held.enter_context(closing(MetricsLog(self.folder, self.steps)))
        self.saver = Saver(self.folder, self.steps, max_saves, pause, self._before_save)
        held.enter_context(closing(self.saver))

    def _take_steps(self, progress: Progress) -> Generator[int]:
        """Yields each step's number once it is queued on the devices."""
        train = self.config.train
        key = self._to_devices(jax.random.PRNGKey(self.config.seed))
        compiled = compile_step(self.lowered)
        progress.begin()
        batches = load_batches(
            self.training, self.sampler, self.steps, self.sharded, self.stored_training
        )
        first_traced = min(self.steps.start + UNPROFILED_STEPS, self.steps.stop - 1)
        with closing(batches), ExitStack() as trace:
            for step, batch in enumerate(batches, self.steps.start + 1):
                if train.profile_steps and step == first_traced + 1 and self.metrics:
                    trace.enter_context(self.metrics.profile())
                self.state, outcome = compiled(self.state, batch, key)
                logged = step % train.log_every == 0 or step % self.steps_per_epoch == 0
                progress.follow(step, outcome, logged)
                if train.profile_steps and step == first_traced + train.profile_steps:
                    progress.catch_up()
                    trace.close()
                yield step

    def _checkpoint(self, step: int, progress: Progress) -> Checkpoint:
        """At an epoch's end, the model is validated first."""
        progress.catch_up()
        state = jax.tree.map(np.array, jax.device_get(self.state))
        model = dataclasses.replace(
            SavedModel.untuned(self.spec, state.model_weights, self.trained),
            mirror=self.config.eval.mirror,
            precision=self.config.train.precision,
            drawn=self.drawn,
        )
        scores = None
        if step % self.steps_per_epoch == 0:
            read = self.stored.for_validation if self.stored else None
            model, scores = validate(model, self.validation, self.config, read)
            scores |= {"epoch": step // self.steps_per_epoch, "skipped_steps": int(state.skipped)}
            progress.log_validation(step, scores)
        return Checkpoint(step, model, state.training_arrays(), scores)

    def _save(self, checkpoint: Checkpoint, last: bool) -> None:
        self.saver.offer(checkpoint, last)

    def _before_save(self, last: bool) -> None:
        assert self.metrics
        claim.check_not_taken_over(self.folder, self.record)
        self.metrics.publish(last)
