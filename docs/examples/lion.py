"""The paper's model, trained with Lion in place of Adam."""

import optax

from twoaspect_jax.config import default_config
from twoaspect_jax.training.optimizer import in_backbone, is_matrix


def lion(config, schedule):
    return optax.chain(
        optax.scale_by_lion(*config.lion.betas),
        optax.add_decayed_weights(config.train.weight_decay, is_matrix),
        optax.masked(optax.scale(config.train.backbone_rate), in_backbone),
        optax.scale_by_learning_rate(schedule),
    )


def get_config():
    config = default_config()
    with config.unlocked():
        config.lion = {"betas": (0.9, 0.99)}
    config.train.optimizer = lion
    config.train.learning_rate = 2e-4  # Lion's steps are larger than Adam's
    return config
