"""best.py's ideas for tens to thousands of faces, on a laptop. The data sets its length."""

from ml_collections import ConfigDict

from twoaspect_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("best")
    config.data.clip_length = 2

    config.model.backbone = "efficientnet_b0"
    config.model.image_size = 112

    config.train.epochs = 2
    config.train.epoch_scale = 300.0
    config.train.batch_size = 32
    config.train.learning_rate = 1e-3
    config.train.backbone_rate = 1.0
    config.train.weight_decay = 0.05
    return config
