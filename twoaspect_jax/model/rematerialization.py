"""Trades time for memory: a gradient recomputes each block's activations from the block's input."""

from functools import cache
from typing import Any

from flax import nnx

CONTAINERS = (nnx.Dict, nnx.List, nnx.Sequential)


def rematerialize_blocks(module: nnx.Module) -> None:
    """Blocks are the outermost submodules that have layers of their own."""
    for _, child in nnx.iter_children(module):
        if not isinstance(child, nnx.Module):
            continue
        if isinstance(child, CONTAINERS) or not callable(child):
            rematerialize_blocks(child)
        elif any(isinstance(part, nnx.Module) for _, part in nnx.iter_children(child)):
            # A subclass, where a wrapper would change the paths of the block's weights.
            object.__setattr__(child, "__class__", _rematerialized(child.__class__))


@cache
def _rematerialized(block_class: Any) -> type:
    class Rematerialized(block_class):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return nnx.remat(lambda block: block_class.__call__(block, *args, **kwargs))(self)

    return Rematerialized
