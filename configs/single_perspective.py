"""The paper's model with one Transformer block in place of two."""

from ml_collections import ConfigDict

from twoaspect_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.interaction = "single"
    return config
