"""One training step: augmentation, forward, backward and the update, as one compiled program."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict

from twoaspect_jax.devices import (
    check_host_memory,
    choose_precision,
    compiler_options,
    shapes_of,
    shardings,
)
from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import TASKS
from twoaspect_jax.memory import release_freed_memory
from twoaspect_jax.model.assembly import Weights, assemble, weights_of
from twoaspect_jax.model.precision import products_in
from twoaspect_jax.model.preprocessing import preprocess, to_unit_range
from twoaspect_jax.model.rematerialization import rematerialize_blocks
from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.training import lora, loss_scale
from twoaspect_jax.training.augment import paper_augmentation
from twoaspect_jax.training.batches import Batch
from twoaspect_jax.training.losses import ClassWeights, make_targets, paper_loss
from twoaspect_jax.training.optimizer import paper_optimizer, paper_schedule
from twoaspect_jax.training.state import TrainState


class Outcome(NamedTuple):
    """What the host learns of a step."""

    taken: Any  # False where the loss or the gradient was not finite
    loss: Any
    terms: dict[str, Any]  # of the loss, before the tasks' weights
    learning_rate: Any
    loss_scale: Any  # the one that the step used; None unless in float16


def compile_step(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    compiled = lowered.compile()
    release_freed_memory()
    check_host_memory(compiled)
    return compiled


class TrainStep:
    """Joins a config's augmentation, loss and optimiser to the model.

    `jitted(state, batch, key)` gives the next state and an Outcome, and overwrites `state`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        config: ConfigDict,
        class_weights: ClassWeights,
        total_steps: int,
        devices: Sequence[Any],
    ):
        self.spec, self.class_weights = spec, class_weights
        self.config = config = copy.deepcopy(config)
        config.model.update(spec.settings())  # a config's functions see the sizes that are used
        self._device = devices[0]
        self.dtype = choose_precision(config.train.precision, devices[0])

        self.augmentation = config.train.augmentation or paper_augmentation
        self.loss = config.loss.function or paper_loss
        self.schedule = (config.train.schedule or paper_schedule)(config, total_steps)
        optimizer = (config.train.optimizer or paper_optimizer)(config, self.schedule)
        self.optimizer = optax.with_extra_args_support(optimizer)

        replicated, sharded = self._shardings = shardings(devices)
        self.jitted = jax.jit(
            products_in(self.dtype)(self._step),  # all of it, as kernels' gradients are traced last
            in_shardings=(replicated, sharded, replicated),
            out_shardings=replicated,
            donate_argnums=0,
            compiler_options=compiler_options(devices[0]),
        )

    def lower(self, state: TrainState, maps: Any = None) -> jax.stages.Lowered:
        """Traces the step from shapes alone: for faces, or for stored feature maps like `maps`."""
        replicated, sharded = self._shardings
        batch = Batch.abstract(self.config.train.batch_size, self.spec.label_set, maps)
        state, key = shapes_of((state, jax.random.PRNGKey(0)), replicated)
        return self.jitted.lower(state, shapes_of(batch, sharded), key)

    def _step(self, state: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Outcome]:
        scaled = self.dtype == jnp.float16
        scale: Any = state.loss_scale if scaled else 1.0

        def scaled_loss(params: Weights) -> tuple[Array, Any]:
            terms, batch_stats = self._forward(params, state, batch, key)
            weights = {name: self.config.loss[name] if name in TASKS else 1 for name in terms}
            loss = sum(weights[name] * term for name, term in terms.items())
            return loss * scale, (loss, terms, batch_stats)

        grads, (loss, terms, batch_stats) = jax.grad(scaled_loss, has_aux=True)(state.params)
        # In one array: checking each alone would cost an accelerator hundreds of tiny kernels.
        joined, split = ravel_pytree((optax.tree.scale(1 / scale, grads), batch_stats))
        joined = jax.lax.optimization_barrier(joined)
        finite = jnp.isfinite(loss + jnp.linalg.norm(joined))
        grads, batch_stats = split(joined)

        changing = state.replace(frozen={})
        taken = self._update(changing, grads, loss, batch_stats)
        skipped = changing.replace(skipped=state.skipped + 1)
        after: Any = optax.tree.where(finite, taken, skipped)
        after = after.replace(step=state.step + 1, frozen=state.frozen)
        if scaled:
            after = after.replace(loss_scale=loss_scale.adjust(scale, finite, after.step))
        rate = self.schedule(state.step - state.skipped)  # as the optimiser counts
        return after, Outcome(finite, loss, terms, rate, scale if scaled else None)

    def _forward(
        self, params: Weights, state: TrainState, batch: Batch, key: Array
    ) -> tuple[dict[str, Array], Weights]:
        """Gives the loss's terms, and the new batch statistics."""
        config, label_set = self.config, self.spec.label_set
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
        with products_in(jnp.float32):
            weights = lora.merge(params | state.batch_stats | state.frozen)
        model = assemble(self.spec, weights, self.dtype, dropout_key, self._device)
        lora.attach(model, params)
        model.train()
        if config.model.freeze_backbone:
            model.backbone.eval()
        elif config.train.rematerialize:
            rematerialize_blocks(model.backbone)
        if batch.feature_maps is None:
            stages = model(self._images(batch, augment_key))
        else:
            stages = model.head(batch.feature_maps)
        logits = stages["logits"]
        smoothed = model.smooth(logits, batch.gaps, batch.starts, batch.opens)
        stages["logits"], stages["smoothed"] = map(label_set.split_outputs, (logits, smoothed))

        targets = make_targets(batch.labels, label_set, self.class_weights)
        with products_in(jnp.float32):
            terms = self.loss(config, stages, targets)
        if not isinstance(terms, dict) or not terms or any(map(jnp.ndim, terms.values())):
            raise UserError("loss.function must return a dictionary of scalars, by name.")
        batch_stats = weights_of(model, nnx.BatchStat)
        return terms, {name: batch_stats[name] for name in state.batch_stats}

    def _images(self, batch: Batch, key: Array) -> Array:
        images = to_unit_range(batch.faces)
        if self.config.train.augment:
            images = self.augmentation(self.config, key, batch._replace(faces=images))
        return preprocess(images, self.spec)

    def _update(
        self, state: TrainState, grads: Weights, loss: Array, batch_stats: Weights
    ) -> TrainState:
        updates, opt_state = self.optimizer.update(grads, state.opt_state, state.params, value=loss)
        params: Any = optax.apply_updates(state.params, updates)
        ema: Any = state.ema
        if ema:  # it remembers little at first, so that the initial weights fade quickly
            keep = jnp.minimum(
                self.config.train.average_decay, (1 + state.step) / (10 + state.step)
            )
            ema = optax.incremental_update(params | batch_stats, ema, 1 - keep)
        return state.replace(params=params, batch_stats=batch_stats, ema=ema, opt_state=opt_state)
