"""The paper's augmentation, and then a grey square that stays in one place through each clip."""

import jax
import jax.numpy as jnp

from twoaspect_jax.config import default_config
from twoaspect_jax.training.augment import paper_augmentation


def random_erasing(config, key, batch):
    paper_key, place_key = jax.random.split(key)
    images = paper_augmentation(config, paper_key, batch)
    frames, size = images.shape[:2]

    clip = jnp.cumsum(batch.starts) - 1
    centres = jax.random.uniform(place_key, (frames, 2, 1))[clip]
    near = jnp.abs(jnp.linspace(0, 1, size) - centres) < config.erased_side / 2
    inside = near[:, 0, :, None] & near[:, 1, None, :]
    return jnp.where(inside[..., None], 0.5, images)


def get_config():
    config = default_config()
    with config.unlocked():
        config.erased_side = 0.3  # as a fraction of the image's
    config.train.augmentation = random_erasing
    return config
