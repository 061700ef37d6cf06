"""One training step: augmentation, forward, backward and the update, as one compiled program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from clu import metrics
from flax import nnx
from jax import Array
from ml_collections import ConfigDict

from twoaspect_jax.devices import choose_precision, shardings
from twoaspect_jax.labels import TASK_SIZES
from twoaspect_jax.model.layers import Mode
from twoaspect_jax.model.network import Weights, assemble, weights_of
from twoaspect_jax.model.precision import products_in
from twoaspect_jax.model.preprocessing import preprocess
from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.training import loss_scale
from twoaspect_jax.training.augment import augment
from twoaspect_jax.training.losses import ClassWeights, task_losses
from twoaspect_jax.training.state import TrainState
from twoaspect_jax.weights.saved import BACKBONE

LOSS_NAMES = ("loss", *(f"loss_{task}" for task in TASK_SIZES))
Losses: Any = metrics.Collection.create(**{n: metrics.Average.from_output(n) for n in LOSS_NAMES})


class Batch(NamedTuple):
    faces: Any  # uint8 [frames, 112, 112, 3]
    labels: Any  # float32 [frames, 15], NaN where missing
    gaps: Any  # float32 [frames]
    starts: Any  # bool [frames]: where a clip begins
    opens: Any  # bool [frames]: where a video of several frames begins


class Outcome(NamedTuple):
    taken: Any  # False where the loss or the gradient was not finite
    loss_scale: Any  # the one that the step used; None unless in float16


def learning_rate_schedule(peak: float, steps: int) -> optax.Schedule:
    """Linear warm-up over the first tenth, then cosine decay to a thousandth."""
    warmup = steps // 10
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps, peak / 1000)


def make_train_step(
    spec: ModelSpec,
    config: ConfigDict,
    class_weights: ClassWeights,
    total_steps: int,
    devices: Sequence[Any],
) -> Any:
    """Gives step(state, losses, batch, key) -> (state, losses, outcome)."""
    train = config.train
    dtype = choose_precision(train.precision, devices[0])
    scaled = dtype == jnp.float16
    schedule = learning_rate_schedule(train.learning_rate, total_steps)

    def loss_of(params: Weights, state: TrainState, batch: Batch, key: Array) -> tuple[Array, Any]:
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
        model = assemble(spec, params | state.statistics | state.frozen)
        mode = Mode(True, nnx.Rngs(dropout_key), train.rematerialize)
        if train.augment:
            images = augment(augment_key, batch.faces, spec)
        else:
            images = preprocess(batch.faces, spec)
        feature_map = model.backbone(images.astype(dtype), Mode() if state.frozen else mode)
        logits = model.head(feature_map, mode)["logits"]
        logits = model.smooth(logits, batch.gaps, batch.starts, batch.opens)

        by_task = task_losses(logits, batch.labels, class_weights)
        loss = sum(config.loss[task] * by_task[task] for task in TASK_SIZES)
        losses = {"loss": loss, **{f"loss_{task}": by_task[task] for task in TASK_SIZES}}
        statistics = weights_of(model, nnx.BatchStat)
        return loss * scale_of(state), (
            losses,
            {name: statistics[name] for name in state.statistics},
        )

    def scale_of(state: TrainState) -> Any:
        return state.loss_scale if scaled else 1.0

    def update(state: TrainState, grads: Weights, norm: Array, statistics: Weights) -> TrainState:
        if train.clip_norm:
            grads = optax.tree.scale(train.clip_norm / jnp.maximum(norm, train.clip_norm), grads)
        directions, adam = optax.scale_by_adam().update(grads, state.adam)
        params, rate = {}, schedule(state.step)
        for name, param in state.params.items():
            decay = train.weight_decay * param if train.weight_decay and _decays(name, param) else 0
            share = train.backbone_rate if name.startswith(BACKBONE) else 1
            params[name] = param - rate * share * (directions[name] + decay)
        average = state.average
        if average:  # it remembers little at first, so that the initial weights fade quickly
            keep = jnp.minimum(train.average_decay, (1 + state.step) / (10 + state.step))
            average = optax.incremental_update(params | statistics, average, 1 - keep)
        return state.replace(params=params, statistics=statistics, average=average, adam=adam)

    @products_in(dtype)  # around the whole step, as hand-written gradients are traced last
    def step(state: TrainState, totals: Any, batch: Batch, key: Array) -> tuple[Any, Any, Outcome]:
        grads, (losses, statistics) = jax.grad(loss_of, has_aux=True)(
            state.params, state, batch, key
        )
        grads = optax.tree.scale(1 / scale_of(state), grads)
        norm = optax.tree.norm(grads)
        finite = jnp.isfinite(norm + losses["loss"] + optax.tree.norm(statistics))

        taken = (
            update(state, grads, norm, statistics).replace(frozen={}),
            totals.merge(Losses.single_from_model_output(**losses)),
        )
        skipped = state.replace(frozen={}, skipped=state.skipped + 1), totals
        after, totals = optax.tree.where(finite, taken, skipped)
        after = after.replace(step=state.step + 1, frozen=state.frozen)
        if scaled:
            after = after.replace(
                loss_scale=loss_scale.adjust(state.loss_scale, finite, after.step)
            )
        return after, totals, Outcome(finite, state.loss_scale if scaled else None)

    copied, by_frame = shardings(devices)
    inputs = (copied, copied, by_frame, copied)
    return jax.jit(step, in_shardings=inputs, out_shardings=copied, donate_argnums=0)


def _decays(name: str, param: Array) -> bool:
    """Weight decay is for matrices, not for biases, norms, queries, positions or smoothing."""
    return param.ndim > 1 and not name.endswith(("bias", "queries", "positions"))
