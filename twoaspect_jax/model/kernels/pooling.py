"""Pools as elementwise steps over shifted views. XLA's own reduce and scatter by window."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def windows(x: Array, size: Sequence[int], strides: Sequence[int]) -> list[Array]:
    """One shifted view of [frames, rows, columns, channels] for each tap, row by row."""
    frames, rows, columns, channels = x.shape
    rows, columns = rows - size[0] + 1, columns - size[1] + 1
    return [
        lax.slice(x, (0, i, j, 0), (frames, i + rows, j + columns, channels), (1, *strides, 1))
        for i, j in product(range(size[0]), range(size[1]))
    ]


def pad_by_one(x: Array) -> Array:
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))


@jax.custom_vjp
def average_pool(x: Array) -> Array:
    """The mean of each 3x3 window, padding counted."""
    views = windows(pad_by_one(x).astype(jnp.float32), (3, 3), (1, 1))
    return (reduce(jnp.add, views) / 9).astype(x.dtype)


# It is its own transpose. JAX would add up nine padded copies of the gradient, in float32.
average_pool.defvjp(lambda x: (average_pool(x), None), lambda _, grad: (average_pool(grad),))


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def max_pool(x: Array, size: int = 3) -> Array:
    """The maximum of each 2x2 or 3x3 window, at stride 2."""
    return reduce(jnp.maximum, windows(x, (size, size), (2, 2)))


def max_pool_winners(x: Array, size: int = 3) -> tuple[Array, Array]:
    """Also gives the tap that won each window. Of equal values, the first wins."""
    y, *views = windows(x, (size, size), (2, 2))
    winners = jnp.zeros(y.shape, jnp.int8)
    for tap, view in enumerate(views, 1):
        winners = jnp.where(view > y, tap, winners)
        y = jnp.maximum(y, view)
    return y, winners


def unpool(grad: Array, winners: Array, shape: Sequence[int], size: int = 3) -> Array:
    """A max pool's gradient. Each pixel gathers from its windows, where XLA would scatter."""
    frames, rows, columns, channels = grad.shape
    shares = []
    for up, left in product(range(size - 1), repeat=2):
        # The taps that a square of four pixels has in its last window, or in one before that.
        i, j = np.indices((2, 2)) + 2 * np.array([up, left])[:, None, None]
        taps = np.where((i < size) & (j < size), size * i + j, -1).astype(np.int8)
        edges = (0, 0), (up, 1 - up), (left, 1 - left), (0, 0)
        winner, share = (jnp.pad(x, edges)[:, :, None, :, None] for x in (winners, grad))
        shares.append(jnp.where(winner == taps[:, None, :, None], share, 0))
    pixels = reduce(jnp.add, shares).reshape(frames, 2 * rows + 2, 2 * columns + 2, channels)
    return pixels[:, : shape[1], : shape[2]]


def _max_pool_forward(x: Array, size: int) -> tuple[Array, tuple[Array, Array]]:
    y, winners = max_pool_winners(x, size)
    return y, (winners, x[:0])  # the empty slice carries x's size


def _max_pool_backward(size: int, saved: tuple[Array, Array], grad: Array) -> tuple[Array]:
    winners, empty = saved
    # Without the barrier, a convolution takes over the last additions, and each share is stored.
    return (lax.optimization_barrier(unpool(grad, winners, empty.shape, size)),)


max_pool.defvjp(_max_pool_forward, _max_pool_backward)
