"""The Two-Aspect model for facial affect: action units, expressions, valence and arousal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import LabelSet

if TYPE_CHECKING:
    from twoaspect_jax.api import Model, load
    from twoaspect_jax.data.source import dataset_builder
    from twoaspect_jax.inference.results import Face, Frame
    from twoaspect_jax.inference.stream import Stream
    from twoaspect_jax.model.backbones import Backbone, register_backbone

__version__ = "0.1.0"
__all__ = [
    "Backbone",
    "Face",
    "Frame",
    "LabelSet",
    "Model",
    "Stream",
    "UserError",
    "dataset_builder",
    "load",
    "register_backbone",
]

_HOMES = {
    "api": ("Model", "load"),
    "data.source": ("dataset_builder",),
    "inference.results": ("Face", "Frame"),
    "inference.stream": ("Stream",),
    "model.backbones": ("Backbone", "register_backbone"),
}


def __getattr__(name: str) -> Any:
    """Imports a name on first use, so that --help and `score` load no JAX."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
