"""best.py's ideas for tens to thousands of faces, on a laptop. The data sets its length."""

from ml_collections import ConfigDict

from twoaspect_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("best")
    config.data.clip_length = 2

    config.model.backbone = "efficientnet_b0"
    config.model.image_size = 112

    config.loss.class_weight_power = 0.25
    config.loss.au = 4.0

    config.train.epochs = 2
    config.train.epoch_scale = 400.0
    config.train.batch_size = 32
    config.train.learning_rate = 2.5e-4
    config.train.backbone_rate = 2.0
    config.train.weight_decay = 0.05
    return config
