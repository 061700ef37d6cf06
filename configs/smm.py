"""SMM-EmotionNet's fusion in place of the task queries, at the paper's sizes."""

from ml_collections import ConfigDict

from twoaspect_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.interaction = "smm"
    return config
