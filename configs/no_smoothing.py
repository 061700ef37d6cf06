"""The paper's model with each frame judged alone."""

from ml_collections import ConfigDict

from twoaspect_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.smoothing = "none"
    return config
