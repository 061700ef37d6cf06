"""The paper's model and recipe: two perspectives and TS, on the rows that have every label."""

from ml_collections import ConfigDict

from twoaspect_jax.config import default_config


def get_config() -> ConfigDict:
    return default_config()
