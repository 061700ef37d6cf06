"""The paper's loss, with a focal loss for the expression and a term on the attention maps."""

import jax.numpy as jnp
import optax

from twoaspect_jax.config import default_config
from twoaspect_jax.training.losses import paper_loss, weighted_mean


def focal_loss(config, stages, targets):
    terms = paper_loss(config, stages, targets)

    logits, target = stages["smoothed"]["expression"], targets["expression"]
    entropy = optax.softmax_cross_entropy_with_integer_labels(logits, target.values)
    doubt = jnp.maximum(1 - jnp.exp(-entropy), 1e-6)  # at 0, a power below 1 has no gradient
    weights = target.known * target.class_weights[target.values]
    terms["expression"] = weighted_mean(doubt**config.loss.gamma * entropy, weights)

    terms["sparsity"] = config.loss.sparsity * stages["attention"].mean()
    return terms


def get_config():
    config = default_config()
    with config.unlocked():
        config.loss.gamma = 2.0
        config.loss.sparsity = 0.01
    config.loss.function = focal_loss
    return config
