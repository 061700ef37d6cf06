"""--config, and a --config.NAME flag for each of that config's settings."""

import ast
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from ml_collections import ConfigDict

from twoaspect_jax.commands import options
from twoaspect_jax.config import default_config, flatten, load_config, shipped_configs
from twoaspect_jax.settings import FUNCTIONS, SETTINGS

PREFIX = "config."
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def parse_with_config(
    parser: ArgumentParser, argv: list[str] | None, default: str | None = None
) -> tuple[Namespace, ConfigDict]:
    """The config is loaded first, since it may add settings. A misspelt flag is an error."""
    early = ArgumentParser(parser.prog, parser.usage, add_help=False, allow_abbrev=False)
    for each in (early, parser):
        each.add_argument(
            "--config",
            default=default,
            required=each is parser and not default,
            help=f"a Python file, or {', '.join(shipped_configs())}",
        )
        options.add_code(each)
    first, _ = early.parse_known_args(argv)
    options.run_code(first)
    config = load_config(first.config) if first.config else default_config()

    add_setting_flags(parser, config)
    arguments = parser.parse_args(argv)
    config.update_from_flattened_dict(overrides_from(arguments))
    return arguments, config


def add_setting_flags(parser: ArgumentParser, config: ConfigDict) -> None:
    group = parser.add_argument_group("settings, each with the config's value")
    for name, value in flatten(config).items():
        if name in FUNCTIONS or callable(value):
            continue
        *groups, key = name.split(".")
        kind = (config[".".join(groups)] if groups else config).get_type(key)
        parsing: dict[str, Any] = {"type": PARSERS.get(kind, _literal)}
        if kind is bool:
            parsing |= {"nargs": "?", "const": True}
        shown = re.sub(r"[()\[\]\s]", "", repr(value)) if kind in (tuple, list) else repr(value)
        group.add_argument(f"--{PREFIX}{name}", metavar=shown, help=_help(name), **parsing)


def overrides_from(arguments: Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    return {name.removeprefix(PREFIX): given[name] for name in given if name.startswith(PREFIX)}


def _help(name: str) -> str:
    if name not in SETTINGS:
        return "This config's own setting."
    text = re.sub(r"\[(.+?)\]\((.+?)(#.*?)?\)", r"\1 (docs/\2)", SETTINGS[name].meaning)
    return text.replace("`", "").replace("%", "%%")


def _boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ArgumentTypeError(f"{text!r} is neither True nor False")
    return BOOLEANS[text.lower()]


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        raise ArgumentTypeError(f"{text!r} is not a Python literal, such as 0.9,0.99") from None


def _sequence(text: str) -> tuple[Any, ...]:
    value = _literal(text)
    return tuple(value) if isinstance(value, tuple | list) else (value,)


PARSERS: dict[Any, Any] = {int: int, float: float, str: str, bool: _boolean}
PARSERS |= {tuple: _sequence, list: lambda text: list(_sequence(text))}
