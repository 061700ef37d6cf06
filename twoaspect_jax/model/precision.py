"""Half precision where it is asked for, and float32 that means float32 everywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

NORMS = (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm)


@contextmanager
def products_in(dtype: DTypeLike) -> Iterator[None]:
    """For the matrix products and convolutions traced in a block, or in a decorated function.

    By default JAX rounds a float32 product's operands: to bf16 on a TPU, and to TF32 on a GPU.
    """
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
        yield


def set_dtype(module: nnx.Module, dtype: DTypeLike) -> None:
    """Gives every layer that has no dtype of its own this one. Parameters stay float32."""
    layer: Any
    for _, layer in nnx.iter_modules(module):
        if getattr(layer, "dtype", dtype) is None:
            layer.dtype = dtype
            if isinstance(layer, NORMS):
                layer.promote_dtype = _unrounded


def _unrounded(arrays: Any, /, **_: Any) -> Any:
    """A norm would round its statistics too, and a variance can overflow float16."""
    return arrays
