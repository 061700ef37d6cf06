"""Every setting of a training run, and how a config is found and overridden.

The defaults are the paper's recipe. docs/settings.md explains each setting.
"""

import argparse
import importlib
import math
import pkgutil
import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from twoaspect_jax.errors import UserError
from twoaspect_jax.model.spec import PRECISIONS, ModelSpec

SHIPPED = "twoaspect_jax.configs"


def default_config() -> ConfigDict:
    settings = {
        "seed": 0,
        "data": {
            "root": "",
            "image_folders": "",
            "drawn_people": 0,
            "keep_partial_labels": False,
            "skip_missing_images": False,
            "min_video_rows": 10,
            "clip_length": 64,
            "balance": 0.0,
            "folds": 0,
            "fold": 0,
        },
        "model": {**ModelSpec().settings(), "weights": "default", "freeze_backbone": False},
        "loss": {"class_weights": True, "va": 1.0, "expression": 1.0, "au": 1.0},
        "train": {
            "epochs": 100,
            "steps_per_epoch": 0,
            "batch_size": 256,
            "learning_rate": 1e-3,
            "backbone_rate": 1.0,
            "weight_decay": 0.0,
            "clip_norm": 0.0,
            "average_decay": 0.0,
            "augment": True,
            "precision": "auto",
            "rematerialize": False,
            "checkpoint_minutes": 10.0,
            "max_saves": 0,
            "log_every": 20,
            "profile_steps": 0,
        },
        "eval": {"batch_size": 0, "mirror": False, "tune_thresholds": False},
    }
    return ConfigDict(settings).lock()


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Settings by dotted name."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            flat.update({f"{key}.{name}": inner for name, inner in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def changes(config: ConfigDict) -> dict[str, Any]:
    """The settings that differ from the paper's."""
    defaults = flatten(default_config())
    return {key: value for key, value in flatten(config).items() if value != defaults.get(key)}


def shipped_configs() -> list[str]:
    return [
        module.name for module in pkgutil.iter_modules(importlib.import_module(SHIPPED).__path__)
    ]


def load_config(name: str, overrides: dict[str, Any] | None = None) -> ConfigDict:
    """From a Python file that defines get_config(), or by the name of a shipped config."""
    shipped = name.removeprefix("configs/").removesuffix(".py")
    try:
        if Path(name).is_file():
            config = runpy.run_path(name)["get_config"]()
        elif shipped in shipped_configs():
            config = importlib.import_module(f"{SHIPPED}.{shipped}").get_config()
        else:
            raise UserError(
                f"No config {name}; give a file, or one of {', '.join(shipped_configs())}."
            )
        config.lock().update_from_flattened_dict(overrides or {})
    except (AttributeError, KeyError, SyntaxError, TypeError) as error:
        raise UserError(f"The config {name} does not load: {error!r}") from None
    return config


def check_config(config: ConfigDict, devices: int) -> None:
    def require(key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UserError(f"{key} is {settings[key]!r}; use {wanted}.")

    settings, data = flatten(config), config.data
    for key, value in settings.items():
        if isinstance(value, int | float):
            require(key, 0 <= value < math.inf, "0 or more")
    for key in ("data.clip_length", "train.epochs", "train.batch_size", "train.log_every"):
        require(key, settings[key] >= 1, "1 or more")
    whole_shares = config.train.batch_size % devices == 0
    require("train.batch_size", whole_shares, f"a multiple of the {devices} devices")
    require("train.average_decay", config.train.average_decay < 1, "less than 1")
    require("train.precision", config.train.precision in PRECISIONS, " or ".join(PRECISIONS))
    require("data.folds", data.folds != 1, "2 or more, or 0 for no folds")
    require("data.fold", data.fold < max(data.folds, 1), f"less than data.folds, {data.folds}")


def add_override_flags(parser: argparse.ArgumentParser) -> None:
    """Adds --config.NAME for every setting, so that a misspelt one is an error."""
    group = parser.add_argument_group("settings, with the paper's values (see docs/settings.md)")
    for key, default in flatten(default_config()).items():
        options: dict[str, Any] = {"type": type(default)}
        if isinstance(default, bool):
            options = {"type": boolean, "nargs": "?", "const": True}
        group.add_argument(f"--config.{key}", metavar=repr(default), **options)


def overrides_from(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    return {key.removeprefix("config."): given[key] for key in given if key.startswith("config.")}


def boolean(text: str) -> bool:
    return bool(("false", "true", "0", "1").index(text.lower()) % 2)
