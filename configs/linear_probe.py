"""What any head must beat: linear outputs on the mean of a frozen DINOv2's last tokens."""

from ml_collections import ConfigDict

from twoaspect_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("best")
    config.model.averaged_blocks = 1
    config.model.freeze_backbone = True
    config.model.interaction = "none"

    config.train.epochs = 30
    config.train.learning_rate = 3e-3
    config.train.weight_decay = 0.0
    return config
