"""Every setting of a training run. --help and docs/settings.md both come from this table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from twoaspect_jax.errors import UserError
from twoaspect_jax.model.spec import PRECISIONS, ModelSpec


class Setting(NamedTuple):
    default: Any  # the paper's value; None for a function, which only a config file can give
    meaning: str  # Markdown, with links into docs/
    may_change: bool = False  # when a run resumes


_PAPER = ModelSpec()

SETTINGS = {
    "seed": Setting(0, "Decides the initial weights, clips, augmentation and dropout."),
    "data.root": Setting("", "The [data folder](challenge.md#the-data-folder).", True),
    "data.image_folders": Setting("", "More folders of images, separated by commas.", True),
    "data.drawn_people": Setting(
        0, "Without `data.root`, draw this many cartoon people and train on them."
    ),
    "data.keep_partial_labels": Setting(False, "Also train on rows that lack some task's label."),
    "data.skip_missing_images": Setting(
        False, "Leave out rows without an image, in both splits, in place of stopping."
    ),
    "data.min_video_rows": Setting(
        10, "Videos with fewer usable rows are not trained on. A set of photos is spared."
    ),
    "data.decoded_gb": Setting(
        16.0,
        "On an accelerator, [keep this much decoded](performance.md#feeding-an-accelerator).",
        True,
    ),
    "data.clip_length": Setting(
        64, "The most rows in a clip. Shorter clips put more people in a batch."
    ),
    "data.balance": Setting(
        0.0,
        "Draw clips by their expression's count to the power of minus this. 0 uses every row "
        "once; 1 shows all expressions equally.",
    ),
    "data.folds": Setting(0, "Cut the training videos into this many folds. 0 is off."),
    "data.fold": Setting(0, "The fold to validate on, counted from 0."),
    "model.backbone": Setting(
        _PAPER.backbone,
        "Or another [built-in one](weights.md), such as `dinov2_small` or `efficientnet_b0`; "
        "`tiny` (four untrained layers, for tests); or [your own](extending.md#a-backbone).",
    ),
    "model.backbone_blocks": Setting(
        _PAPER.backbone_blocks,
        "Cut a ViT after this many blocks; its final norm still follows. 0 keeps them all.",
    ),
    "model.averaged_blocks": Setting(
        _PAPER.averaged_blocks,
        "A ViT's map is the mean over this many of its last blocks. Other backbones ignore it.",
    ),
    "model.weights": Setting(
        "default",
        "The backbone's usual weights; `none`; or a [file, folder or Hugging Face id](weights.md).",
    ),
    "model.freeze_backbone": Setting(
        False, "Keep the backbone's weights and batch statistics as they are."
    ),
    "model.image_size": Setting(
        0,
        "What faces are resized to. 0 is the size of the weights or the backbone: 224 for the "
        "usual ones. A ViT needs a multiple of its patch size: 14 for DINOv2.",
    ),
    "model.regions": Setting(_PAPER.regions, "The number of attention maps, U."),
    "model.region_width": Setting(
        _PAPER.region_width, "The numbers that describe a region, D; a multiple of `model.heads`."
    ),
    "model.region_pooling": Setting(
        _PAPER.region_pooling,
        "The paper's region encoders. Or `attention`, for [weighted means](beyond.md#the-head).",
    ),
    "model.heads": Setting(_PAPER.heads, "Attention heads in the Transformer blocks and queries."),
    "model.feedforward": Setting(
        _PAPER.feedforward, "The width of the Transformer blocks' feed-forward layers."
    ),
    "model.query_width": Setting(
        _PAPER.query_width, "Of the task queries' heads together. 0 makes each as wide as a region."
    ),
    "model.region_dropout": Setting(_PAPER.region_dropout, "On the regions' tokens."),
    "model.interaction": Setting(
        _PAPER.interaction,
        "Two perspectives. Or `single`, `smm`, or `none` for linear outputs on the backbone.",
    ),
    "model.smoothing": Setting(
        _PAPER.smoothing, "Temporal smoothing, forward in time. Or `bts` (both ways), or `none`."
    ),
    "model.time_aware": Setting(
        _PAPER.time_aware,
        "Let smoothing [fade with the real gap](beyond.md#smoothing-that-knows-time) between "
        "frames.",
    ),
    "model.initial_state": Setting(
        _PAPER.initial_state,
        "Open each video with a trained state. If False, it opens with its first frame.",
    ),
    "loss.class_weights": Setting(True, "Weight rare expressions and AUs up."),
    "loss.class_weight_power": Setting(
        1.0, "Raise those weights to this power. At 1, all classes weigh the same."
    ),
    "loss.va": Setting(1.0, "The weight of valence and arousal."),
    "loss.expression": Setting(1.0, "The weight of the expression."),
    "loss.au": Setting(1.0, "The weight of the action units."),
    "loss.function": Setting(None, "Your own [loss](extending.md#a-loss)."),
    "train.epochs": Setting(
        100, "How long to train. May be raised when a run resumes, which stretches the schedule."
    ),
    "train.steps_per_epoch": Setting(0, "Steps between validations. 0 is one pass over the rows."),
    "train.epoch_scale": Setting(
        0.0,
        "Unless that is set, an epoch has this many frames times the square root of the number of "
        "rows. 0 is off.",
    ),
    "train.batch_size": Setting(
        256, "Frames a step, over all devices; a multiple of their number."
    ),
    "train.learning_rate": Setting(1e-3, "The schedule's peak."),
    "train.backbone_rate": Setting(1.0, "The backbone's learning rate, as a factor on that."),
    "train.lora_rank": Setting(
        0,
        "Adapt a Transformer backbone by [LoRA](beyond.md#adapting-the-backbone) of this rank. At "
        "0, or with another kind of backbone, all its weights train.",
    ),
    "train.weight_decay": Setting(0.0, "AdamW's, on matrices only."),
    "train.clip_norm": Setting(0.0, "Clip the gradient's global norm to this. 0 is off."),
    "train.optimizer": Setting(None, "Your own [Optax chain](extending.md#an-optimiser)."),
    "train.schedule": Setting(
        None, "Your own [learning-rate schedule](extending.md#an-optimiser)."
    ),
    "train.average_decay": Setting(
        0.0, "Validate and predict with a moving average (EMA) of the weights. 0 is off."
    ),
    "train.augment": Setting(True, "Augment: by default, the paper's crop, mirror and jitter."),
    "train.warp": Setting(
        0.0,
        "Also zoom by up to this fraction, shift by half of it, and turn by twice it in radians.",
    ),
    "train.augmentation": Setting(None, "Your own [augmentation](extending.md#augmentation)."),
    "train.store_features": Setting(
        True,
        "With a frozen backbone, [compute its maps once](training.md#stored-features). The "
        "built-in augmentation then only mirrors.",
        True,
    ),
    "train.store_gb": Setting(
        64.0, "The most disk space that all stored features may take together.", True
    ),
    "train.precision": Setting(
        "auto",
        "The backbone's [precision](performance.md#precision). Or `float32`, `bfloat16`, "
        "`float16`. Saved with the model.",
    ),
    "train.rematerialize": Setting(
        False, "Recompute the backbone's activations to save memory.", True
    ),
    "train.checkpoint_minutes": Setting(10.0, "Save this often, and after every epoch.", True),
    "train.save_pause_seconds": Setting(
        60.0, "Skip an epoch's save this soon after another. The best epoch is still kept.", True
    ),
    "train.max_saves": Setting(
        0,
        "Save at most this many times, evenly spaced, and when stopped. The best epoch is still "
        "kept. 0 is no limit, except [on Google Drive](scaling.md#colab).",
        True,
    ),
    "train.log_every": Setting(20, "Steps between log records.", True),
    "train.profile_steps": Setting(
        0, "Write a profiler trace of this many steps to `WORKDIR/tensorboard`.", True
    ),
    "eval.batch_size": Setting(0, "Frames at a time in validation. 0 suits the device.", True),
    "eval.mirror": Setting(False, "Average each face with its mirror image. Saved with the model."),
    "eval.tune_thresholds": Setting(
        False, "Choose a [threshold per AU](beyond.md#au-thresholds). Saved with the model."
    ),
}
DEFAULTS = {name: setting.default for name, setting in SETTINGS.items()}
FUNCTIONS = [name for name, default in DEFAULTS.items() if default is None]


def changes(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that differ from the paper's, and any that a config has added."""
    changed = {k: v for k, v in settings.items() if k not in DEFAULTS or v != DEFAULTS[k]}
    if changed.get("model.image_size") == _PAPER.image_size:
        del changed["model.image_size"]
    return changed


def check_settings(settings: Mapping[str, Any], devices: int) -> None:
    def require(name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UserError(f"{name} is {settings[name]!r}; use {wanted}.")

    for name, default in DEFAULTS.items():
        if name not in settings:
            raise UserError(f"The config lacks {name}; start it from default_config().")
        if isinstance(default, int | float):
            require(name, 0 <= settings[name] < math.inf, "0 or more")
    for name in FUNCTIONS:
        require(name, settings[name] is None or callable(settings[name]), "a function")
    for name in ("data.clip_length", "train.epochs", "train.batch_size", "train.log_every"):
        require(name, settings[name] >= 1, "1 or more")
    batch_size, folds = settings["train.batch_size"], settings["data.folds"]
    require("train.batch_size", batch_size % devices == 0, f"a multiple of the {devices} devices")
    require("train.average_decay", settings["train.average_decay"] < 1, "less than 1")
    require("train.precision", settings["train.precision"] in PRECISIONS, " or ".join(PRECISIONS))
    require("data.folds", folds != 1, "2 or more, or 0 for no folds")
    require("data.fold", settings["data.fold"] < max(folds, 1), f"less than data.folds, {folds}")
