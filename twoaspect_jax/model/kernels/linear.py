"""Linear layers as products of two matrices, whatever their inputs' other axes."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def matrix_product(x: Array, kernel: Array, axes: Any, **options: Any) -> Array:
    """What Flax's linear layers call in place of lax.dot_general.

    For the weights' gradient, a CPU would copy inputs with more than two axes to transpose them.
    """
    (inputs, kernels), (batches, _) = axes
    last, first = tuple(range(x.ndim - len(inputs), x.ndim)), tuple(range(len(inputs)))
    if batches or any(options.values()) or (tuple(inputs), tuple(kernels)) != (last, first):
        return lax.dot_general(x, kernel, axes, **options)
    return as_matrices(jnp.matmul, x, kernel, len(inputs))


def as_matrices(multiply: Callable[..., Array], x: Array, kernel: Array, axes: int) -> Array:
    """Contracts x's last `axes` axes with the kernel's first."""
    inputs = math.prod(kernel.shape[:axes])
    y = multiply(x.reshape(-1, inputs), kernel.reshape(inputs, -1))
    return y.reshape(*x.shape[:-axes], *kernel.shape[axes:])
