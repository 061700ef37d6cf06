"""The paper's model on drawn faces, small enough for two cores. It needs no data."""

from ml_collections import ConfigDict

from twoaspect_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.drawn_people = 120
    config.data.keep_partial_labels = True
    config.data.clip_length = 4
    config.model.image_size = 96
    config.model.feedforward = 128
    config.model.freeze_backbone = True
    config.train.epochs = 3
    config.train.batch_size = 32
    config.train.learning_rate = 2e-3
    config.train.augment = False
    return config
