"""Winograd's minimal filtering along one axis: the same convolution in far fewer multiplications.

Four outputs of a 3, 5 or 7-tap filter take 6, 8 or 10 products in place of 12, 20 or 28. That pays
on a CPU, where arithmetic is the limit. On accelerators memory is, and their libraries choose.
It is for inference, where kernels are transformed once.
"""

import math
from collections.abc import Sequence
from functools import cache, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from twoaspect_jax.model.kernels.convolution import plain_convolve

TILE = 4  # outputs at a time. Larger tiles round worse and gain little.
POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -4 / 3)


@cache
def _matrices(taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook's transforms for inputs, kernels and outputs; each has one row a product."""
    products = TILE + taps - 1

    def evaluation(terms: int) -> np.ndarray:  # of a polynomial, at POINTS and at infinity
        finite = np.vander(np.array(POINTS[: products - 1], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(products)).T.round(12), evaluation(taps), evaluation(TILE)


def _combine(factors: np.ndarray, terms: Sequence[Array]) -> Array:
    pairs = zip(factors.tolist(), terms, strict=True)
    return reduce(lax.add, [term if f == 1 else f * term for f, term in pairs if f])


def _axis(size: Sequence[int]) -> int:
    """The kernel's longer axis."""
    return int(size[1] > size[0])


def transform_kernel(kernel: Array) -> list[Array]:
    """A [rows, columns, in, out] kernel as several that are one tap long on its longer axis."""
    axis = _axis(kernel.shape)
    taps = jnp.split(kernel, kernel.shape[axis], axis)
    return [_combine(row, taps) for row in _matrices(len(taps))[1]]


@partial(jax.jit, static_argnums=(2, 3))  # layers of one shape are traced once
def convolve(
    x: Array, kernels: Sequence[Array], size: tuple[int, ...], padding: tuple[int, ...]
) -> Array:
    """At stride 1, with transform_kernel's result for a kernel of `size`."""
    side = _axis(size)
    axis, taps, margin = 1 + side, size[side], padding[side]
    to_products, _, to_outputs = _matrices(taps)
    length = x.shape[axis] + 2 * margin - taps + 1
    tiles = math.ceil(length / TILE)
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = margin, margin + tiles * TILE - length, 0
    x = lax.pad(x, jnp.zeros((), x.dtype), edges)

    span = (tiles - 1) * TILE + 1
    inputs = [lax.slice_in_dim(x, first, first + span, TILE, axis) for first in range(len(kernels))]
    across = tuple((0, 0) if i == side else (pad, pad) for i, pad in enumerate(padding))
    factors = to_outputs.astype(x.dtype).reshape(len(kernels), TILE, *[1] * (3 - axis))
    terms = []
    for row, kernel, factor in zip(to_products, kernels, factors, strict=True):
        product = plain_convolve(_combine(row, inputs), kernel, (1, 1), across)
        terms.append(jnp.expand_dims(product, axis + 1) * factor)
    y = lax.collapse(reduce(jnp.add, terms), axis, axis + 2)
    return lax.slice_in_dim(y, 0, length, axis=axis)
