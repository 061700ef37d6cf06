"""The paper's model with bidirectional temporal smoothing."""

from ml_collections import ConfigDict

from twoaspect_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.smoothing = "bts"
    return config
