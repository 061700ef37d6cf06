"""For s-Aff-Wild2, on an accelerator. docs/beyond.md gives the evidence for each choice."""

from ml_collections import ConfigDict

from twoaspect_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.keep_partial_labels = True
    config.data.min_video_rows = 1
    config.data.clip_length = 16

    config.model.backbone = "dinov2_small"
    config.model.averaged_blocks = 7
    config.model.region_pooling = "attention"
    config.model.regions = 16
    config.model.region_width = 128
    config.model.query_width = 128
    config.model.feedforward = 256
    config.model.region_dropout = 0.0
    config.model.smoothing = "bts"
    config.model.time_aware = True
    config.model.initial_state = False  # a long memory would carry it far into each video

    config.loss.class_weight_power = 0.5
    config.loss.au = 2.0

    config.train.epochs = 8
    config.train.batch_size = 128
    config.train.learning_rate = 1e-3
    config.train.backbone_rate = 0.5
    config.train.lora_rank = 16
    config.train.weight_decay = 0.5
    config.train.clip_norm = 1.0
    config.train.warp = 0.1

    config.eval.mirror = True
    config.eval.tune_thresholds = True
    return config
