"""The Optax chain and its schedule. train.optimizer and train.schedule replace them."""

import optax
from ml_collections import ConfigDict

from twoaspect_jax.model.assembly import BACKBONE, Weights


def paper_schedule(config: ConfigDict, total_steps: int) -> optax.Schedule:
    """Linear warm-up over the first tenth, then cosine decay to a thousandth."""
    peak, warmup = config.train.learning_rate, total_steps // 10
    return optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, total_steps, peak / 1000
    )


def paper_optimizer(config: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformation:
    """With the default settings, plain Adam. The links' names are those in a checkpoint."""
    train = config.train
    clip = optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity()
    decay = optax.add_decayed_weights(train.weight_decay, is_matrix)
    return optax.named_chain(
        ("clip", clip),
        ("adam", optax.scale_by_adam()),
        ("decay", decay if train.weight_decay else optax.identity()),
        ("backbone", optax.masked(optax.scale(train.backbone_rate), in_backbone)),
        ("learning_rate", optax.scale_by_learning_rate(schedule)),
    )


def is_matrix(params: Weights) -> dict[str, bool]:
    """A mask for weight decay, which spares biases, norms, queries, places and smoothing."""
    spared = ("bias", "queries", "positions", "centres")
    return {name: p.ndim > 1 and not name.endswith(spared) for name, p in params.items()}


def in_backbone(params: Weights) -> dict[str, bool]:
    return {name: name.startswith(BACKBONE) for name in params}
