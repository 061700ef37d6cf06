"""BCE + CE + (1 - CCC) for valence and for arousal, each over the frames that have its label."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from twoaspect_jax.labels import (
    AU,
    AUS,
    EXPRESSION,
    EXPRESSIONS,
    LABEL_AU,
    LABEL_EXPRESSION,
    LABEL_VA,
    VA,
)
from twoaspect_jax.model.precision import products_in


class ClassWeights(NamedTuple):
    expressions: np.ndarray = np.ones(len(EXPRESSIONS), np.float32)
    au_positives: np.ndarray = np.ones(len(AUS), np.float32)

    @classmethod
    def from_labels(cls, labels: np.ndarray, exposure: np.ndarray | None = None) -> "ClassWeights":
        """The largest class's count over each class's; an AU's negatives over its positives.

        A row counts as often as its `exposure` says that it is shown; by default, once.
        """

        def count(matches: np.ndarray) -> np.ndarray:
            counts = matches.sum(axis=0) if exposure is None else exposure @ matches
            return np.where(counts > 0, counts, 1).astype(np.float32)

        classes = count(labels[:, [LABEL_EXPRESSION]] == np.arange(len(EXPRESSIONS)))
        aus = labels[:, LABEL_AU]
        return cls(classes.max() / classes, count(aus == 0) / count(aus == 1))


@products_in(jnp.float32)
def task_losses(logits: Array, labels: Array, weights: ClassWeights) -> dict[str, Array]:
    """From [frames, 22] logits and [frames, 15] labels. A task without labels costs nothing."""
    known, labels = ~jnp.isnan(labels), jnp.nan_to_num(labels)

    expressions = labels[:, LABEL_EXPRESSION].astype(int)
    entropy = optax.softmax_cross_entropy_with_integer_labels(logits[:, EXPRESSION], expressions)
    importance = known[:, LABEL_EXPRESSION] * jnp.asarray(weights.expressions)[expressions]

    au, on = logits[:, AU], labels[:, LABEL_AU]
    binary = weights.au_positives * on * jax.nn.softplus(-au) + (1 - on) * jax.nn.softplus(au)
    return {
        "va": concordance_loss(logits[:, VA], labels[:, LABEL_VA], known[:, LABEL_VA]).sum(),
        "expression": _mean(entropy, importance),
        "au": _mean(binary.ravel(), known[:, LABEL_AU].ravel()),
    }


def concordance_loss(x: Array, y: Array, known: Array) -> Array:
    """1 - CCC for each column, or 0 where fewer than two frames have its label."""
    x_mean, y_mean = _mean(x, known), _mean(y, known)
    covariance = _mean((x - x_mean) * (y - y_mean), known)
    spread = _mean((x - x_mean) ** 2 + (y - y_mean) ** 2, known) + (x_mean - y_mean) ** 2
    return jnp.where(known.sum(axis=0) > 1, 1 - 2 * covariance / (spread + 1e-8), 0)


def _mean(values: Array, weights: Array) -> Array:
    total = weights.sum(axis=0)
    return (values * weights).sum(axis=0) / jnp.where(total > 0, total, 1)
