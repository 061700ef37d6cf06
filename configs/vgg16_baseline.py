"""The challenge's baseline: a pretrained VGG16 and 22 linear outputs."""

from ml_collections import ConfigDict

from twoaspect_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.backbone = "vgg16"
    config.model.interaction = "none"
    config.model.smoothing = "none"
    config.train.backbone_rate = 0.03  # without batch norm, the full rate would wreck its weights
    return config
