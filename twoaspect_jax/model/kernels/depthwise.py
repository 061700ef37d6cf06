"""Depthwise convolutions. On a CPU, XLA's take 30 times as long as these sums of shifted views."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from twoaspect_jax.model.kernels.pooling import windows

Strides = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]  # before and after, for rows and for columns


def pad_map(x: Array, padding: Padding, strides: Strides = (1, 1)) -> Array:
    """With `strides`, zeros also go between the pixels."""
    edges = [(*sides, stride - 1) for sides, stride in zip(padding, strides, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])


def _weighted_views(padded: Array, kernel: Array, strides: Strides) -> Array:
    views = windows(padded.astype(jnp.float32), kernel.shape[:2], strides)
    taps = kernel.reshape(len(views), -1)
    return reduce(jnp.add, [view * taps[i] for i, view in enumerate(views)]).astype(padded.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_depthwise(x: Array, kernel: Array, strides: Strides, padding: Padding) -> Array:
    """By a [rows, columns, 1, channels] kernel."""
    # Without the barrier, XLA reads the middle view from before the padding, and stores both maps.
    # Training is a tenth slower with it.
    return _weighted_views(lax.optimization_barrier(pad_map(x, padding)), kernel, strides)


def _forward(
    x: Array, kernel: Array, strides: Strides, padding: Padding
) -> tuple[Array, tuple[Array, Array]]:
    return _weighted_views(pad_map(x, padding), kernel, strides), (x, kernel)


@partial(jax.jit, static_argnums=(0, 1))  # layers of one shape are traced once
def _backward(
    strides: Strides, padding: Padding, saved: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    x, kernel = saved

    # One frame's products stay in the cache; a whole batch's would not.
    def add_frame(total: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        pixels, pixel_grads = (part[None].astype(jnp.float32) for part in frame)
        views = windows(pad_map(pixels, padding), kernel.shape[:2], strides)
        products = jnp.stack([view * pixel_grads for view in views])
        return total + products.reshape(len(views), -1, x.shape[-1]).sum(axis=1), None

    zero = jnp.zeros((kernel.size // x.shape[-1], x.shape[-1]), jnp.float32)
    total, _ = lax.scan(add_frame, zero, (x, grad))

    # The input's gradient is a convolution too, with the kernel turned round.
    rest = tuple(
        (size - 1 - before, inputs + before - (outputs - 1) * stride - 1)
        for size, (before, _), stride, inputs, outputs in zip(
            kernel.shape[:2], padding, strides, x.shape[1:3], grad.shape[1:3], strict=True
        )
    )
    x_grad = _weighted_views(pad_map(grad, rest, strides), kernel[::-1, ::-1], (1, 1))
    return x_grad, total.reshape(kernel.shape).astype(kernel.dtype)


convolve_depthwise.defvjp(_forward, _backward)
