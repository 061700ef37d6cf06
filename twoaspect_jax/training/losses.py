"""BCE + CE + (1 - CCC) for valence and for arousal, each over the frames that have its label."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict

from twoaspect_jax.labels import LabelSet
from twoaspect_jax.model.network import Stages

ClassWeights = dict[str, np.ndarray]  # by task, one for each output


class Target(NamedTuple):
    """One task's labels for a batch."""

    values: Array  # [frames, 2 or AUs], or the expression's index as [frames]; 0 where missing
    known: Array  # bool, of the same shape
    class_weights: Array  # of each expression, or of each AU's positives; ones for VA


def paper_loss(config: ConfigDict, stages: Stages, targets: dict[str, Target]) -> dict[str, Array]:
    """A term for each task. One without labels in the batch costs nothing."""
    losses = {"va": concordance_loss, "expression": cross_entropy, "au": binary_cross_entropy}
    return {task: losses[task](stages["smoothed"][task], targets[task]) for task in targets}


def concordance_loss(x: Array, target: Target) -> Array:
    """The sum of 1 - CCC over the columns whose label at least two frames have."""
    y, known = target.values, target.known
    x_mean, y_mean = weighted_mean(x, known), weighted_mean(y, known)
    covariance = weighted_mean((x - x_mean) * (y - y_mean), known)
    variances = weighted_mean((x - x_mean) ** 2 + (y - y_mean) ** 2, known)
    ccc = 2 * covariance / (variances + (x_mean - y_mean) ** 2 + 1e-8)
    return jnp.where(known.sum(axis=0) > 1, 1 - ccc, 0).sum()


def cross_entropy(logits: Array, target: Target) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, target.values)
    return weighted_mean(losses, target.known * target.class_weights[target.values])


def binary_cross_entropy(logits: Array, target: Target) -> Array:
    if_on, if_off = target.class_weights * jax.nn.softplus(-logits), jax.nn.softplus(logits)
    losses = target.values * if_on + (1 - target.values) * if_off
    return weighted_mean(losses.ravel(), target.known.ravel())


def weighted_mean(values: Array, weights: Array) -> Array:
    """Over the first axis; 0 where every weight is."""
    total = weights.sum(axis=0)
    return (values * weights).sum(axis=0) / jnp.where(total > 0, total, 1)


def make_targets(labels: Array, label_set: LabelSet, weights: ClassWeights) -> dict[str, Target]:
    """From [frames, labels]. A task that `weights` lacks gets ones."""
    targets = {}
    for task in label_set.tasks:
        columns = labels[:, label_set.label_slices[task]]
        values, known = jnp.nan_to_num(columns), ~jnp.isnan(columns)
        if task == "expression":
            values, known = values[:, 0].astype(int), known[:, 0]
        ones = np.ones(len(label_set.names_of(task)), np.float32)
        targets[task] = Target(values, known, jnp.asarray(weights.get(task, ones)))
    return targets


def balanced_weights(labels: np.ndarray, label_set: LabelSet, exposure: np.ndarray) -> ClassWeights:
    """The largest class's count over each class's; an AU's negatives over its positives.

    A row counts as often as its `exposure` says that it is shown.
    """

    def count(matches: np.ndarray) -> np.ndarray:
        counts = exposure @ matches
        return np.where(counts > 0, counts, 1).astype(np.float32)

    expression, aus = (labels[:, label_set.label_slices[task]] for task in ("expression", "au"))
    classes = count(expression == np.arange(len(label_set.expressions)))
    return {"expression": classes.max(initial=0) / classes, "au": count(aus == 0) / count(aus == 1)}
