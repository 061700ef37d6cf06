"""The Two-Aspect model for facial affect: action units, expressions, valence and arousal."""

from typing import TYPE_CHECKING, Any

from twoaspect_jax.errors import UserError

if TYPE_CHECKING:
    from twoaspect_jax.api import Model, Stream, load
    from twoaspect_jax.inference.results import Face, Frame

__all__ = ["Face", "Frame", "Model", "Stream", "UserError", "load"]


def __getattr__(name: str) -> Any:
    """Imports the API on first use, so that --help and `score` load no JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from twoaspect_jax import api
    from twoaspect_jax.inference import results

    return getattr(results if name == "Face" else api, name)
