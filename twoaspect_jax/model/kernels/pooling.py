"""Pools as elementwise steps over shifted views. XLA's own reduce and scatter by window."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product

import jax
import jax.numpy as jnp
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


def average_pool(x: Array) -> Array:
    """The mean of each 3x3 window, padding counted."""
    views = windows(pad_by_one(x).astype(jnp.float32), (3, 3), (1, 1))
    return (reduce(jnp.add, views) / 9).astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def max_pool(x: Array, size: int = 3) -> Array:
    """The maximum of each 2x2 or 3x3 window, at stride 2."""
    return reduce(jnp.maximum, windows(x, (size, size), (2, 2)))


def _max_pool_forward(x: Array, size: int) -> tuple[Array, tuple[Array, Array]]:
    y, *views = windows(x, (size, size), (2, 2))
    winner = jnp.zeros(y.shape, jnp.int8)
    for tap, view in enumerate(views, 1):  # of equal values, the first wins
        winner = jnp.where(view > y, tap, winner)
        y = jnp.maximum(y, view)
    return y, (winner, x[:0])  # the empty slice carries x's size


def _max_pool_backward(size: int, saved: tuple[Array, Array], grad: Array) -> tuple[Array]:
    winner, empty = saved
    frames, rows, columns, channels = grad.shape

    def pixels(row_parity: int, column_parity: int) -> Array:
        """The gradient at every other pixel: a gather, where XLA would scatter."""
        total = jnp.zeros((frames, rows + 1, columns + 1, channels), grad.dtype)
        for i, j in product(range(row_parity, size, 2), range(column_parity, size, 2)):
            won = jnp.where(winner == size * i + j, grad, 0)
            total += jnp.pad(won, ((0, 0), (i // 2, 1 - i // 2), (j // 2, 1 - j // 2), (0, 0)))
        return total

    lines = [jnp.concatenate([pixels(i, 0), pixels(i, 1)], axis=-1) for i in (0, 1)]
    woven = jnp.stack(lines, axis=2).reshape(frames, 2 * rows + 2, 2 * columns + 2, channels)
    return (woven[:, : empty.shape[1], : empty.shape[2]],)


max_pool.defvjp(_max_pool_forward, _max_pool_backward)
