"""A run's config: how it is made, found and recorded. settings.py has what it holds."""

import importlib
import json
import os
import pkgutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from twoaspect_jax.errors import UserError
from twoaspect_jax.files import PathLike
from twoaspect_jax.settings import DEFAULTS, FUNCTIONS
from twoaspect_jax.user_code import errors_of, run_file

SHIPPED = "twoaspect_jax.configs"


def default_config() -> ConfigDict:
    """The paper's recipe. It is locked; to add a setting, use `with config.unlocked():`."""
    return unflatten(DEFAULTS)


def shipped_configs() -> list[str]:
    folders = importlib.import_module(SHIPPED).__path__
    return [module.name for module in pkgutil.iter_modules(folders)]


def load_config(name: PathLike, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """From a Python file that defines get_config(), or by the name of a shipped config."""
    shipped = str(name).removeprefix("configs/").removesuffix(".py")
    if Path(name).expanduser().is_file():
        names = run_file(name)
    elif shipped in shipped_configs():
        names = vars(importlib.import_module(f"{SHIPPED}.{shipped}"))
    else:
        raise UserError(f"No config {name}; give a file, or one of {', '.join(shipped_configs())}.")
    with errors_of(name):
        config = names["get_config"]() if "get_config" in names else None
        if not isinstance(config, ConfigDict):
            raise UserError("It must define a get_config() that returns the config.")
        config.lock().update_from_flattened_dict(overrides or {})
    return config


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Settings by dotted name."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            flat.update({f"{key}.{name}": inner for name, inner in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def unflatten(settings: Mapping[str, Any]) -> ConfigDict:
    nested: dict[str, Any] = {}
    for name, value in settings.items():
        *groups, key = name.split(".")
        group = nested
        for part in groups:
            group = group.setdefault(part, {})
        group[key] = placeholder(object) if name in FUNCTIONS and value is None else value
    return ConfigDict(nested).lock()


def as_recorded(config: ConfigDict) -> dict[str, Any]:
    """The settings as run.json holds them, with each function's name in its place."""
    recorded = {}
    for name, value in flatten(config).items():
        try:
            recorded[name] = json.loads(json.dumps(value, default=_as_text))
        except (TypeError, ValueError):
            raise UserError(
                f"{name} is a {type(value).__name__}, which run.json cannot record; use a number, "
                "a string, a tuple of those, or a function."
            ) from None
    return recorded


def _as_text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, partial):
        arguments = json.dumps([value.args, value.keywords], default=_type_name)
        return f"{_as_text(value.func)} with {arguments}"
    if not callable(value):
        raise TypeError
    return getattr(value, "__name__", _type_name(value))


def _type_name(value: object) -> str:
    return type(value).__name__
