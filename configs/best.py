"""The same model with the gains that leading entries report. docs/beyond.md weighs each one."""

from ml_collections import ConfigDict

from twoaspect_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.keep_partial_labels = True
    config.data.min_video_rows = 1
    config.data.clip_length = 16
    config.data.balance = 0.5

    config.model.backbone = "dinov2_small"
    config.model.freeze_backbone = True
    config.model.smoothing = "bts"
    config.model.time_aware = True
    config.model.initial_state = False  # a long memory would carry it far into each video

    config.train.epochs = 15
    config.eval.tune_thresholds = True
    return config
