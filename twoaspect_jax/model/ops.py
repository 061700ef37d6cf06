"""Convolution, batch norm and pooling on [frames, height, width, channels] maps.

Three have hand-written gradients, because the automatic ones are slow on CPU or keep more in
memory than they need. tests/test_ops.py checks each against automatic differentiation.
"""

from functools import partial, reduce
from itertools import product

import jax
import jax.numpy as jnp
from jax import Array, lax

from twoaspect_jax.model import winograd
from twoaspect_jax.model.winograd import Padding

SMALLEST_TILED_MAP = 10


def pad(x: Array, padding: Padding) -> Array:
    rows, columns = padding
    return jnp.pad(x, ((0, 0), (rows, rows), (columns, columns), (0, 0)))


def windows(x: Array, size: tuple[int, ...], stride: int) -> list[Array]:
    """One shifted view of x for each tap of a window, row by row."""
    height, width = x.shape[1] - size[0] + 1, x.shape[2] - size[1] + 1
    return [
        lax.slice(
            x, (0, i, j, 0), (x.shape[0], i + height, j + width, x.shape[3]), (1, stride, stride, 1)
        )
        for i, j in product(range(size[0]), range(size[1]))
    ]


def convolve(x: Array, kernel: Array, stride: int = 1, padding: Padding = (0, 0)) -> Array:
    """Convolves with a [rows, columns, in, out] kernel, in x's precision."""
    kernel = kernel.astype(x.dtype)
    if kernel.shape[:2] == (1, 1) and stride == 1:
        return (x.reshape(-1, x.shape[-1]) @ kernel[0, 0]).reshape(*x.shape[:-1], -1)
    return _convolve(x, kernel, stride, padding)


def plain_convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(side, side) for side in padding],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


@partial(jax.jit, static_argnums=(2, 3))  # layers of one shape are traced once
def convolve_in_tiles(
    x: Array, kernels: list[Array], size: tuple[int, ...], padding: Padding
) -> Array:
    return winograd.convolve(x, kernels, size, padding, plain_convolve)


@partial(jax.jit, static_argnums=(2, 3))
def _fastest_convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    def direct() -> Array:
        return plain_convolve(x, kernel, stride, padding)

    def in_tiles() -> Array:
        return convolve_in_tiles(x, winograd.transform_kernel(kernel), kernel.shape[:2], padding)

    # On a small map, transforming the kernel costs more than it saves.
    if stride > 1 or x.dtype != jnp.float32 or x.shape[1] < SMALLEST_TILED_MAP:
        return direct()
    return lax.platform_dependent(cpu=in_tiles, default=direct)


# Only training differentiates, so only it takes the tiles here; inference folds them in once.
_convolve = jax.custom_vjp(plain_convolve, nondiff_argnums=(2, 3))


def _convolve_forward(
    x: Array, kernel: Array, stride: int, padding: Padding
) -> tuple[Array, tuple[Array, Array]]:
    return _fastest_convolve(x, kernel, stride, padding), (x, kernel)


@partial(jax.jit, static_argnums=(0, 1))  # layers of one shape are traced once
def _convolve_backward(
    stride: int, padding: Padding, saved: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    x, kernel = saved
    direct = partial(plain_convolve, stride=stride, padding=padding)

    def by_convolution() -> Array:
        return jax.linear_transpose(partial(direct, x), kernel)(grad)[0]

    def by_frames() -> Array:
        # XLA's CPU kernel for this gradient runs at a fifth of a matrix product's speed.
        # One frame's patches stay in the cache; a whole batch's would not.
        def add_frame(total: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
            taps = windows(pad(frame[0][None], padding), kernel.shape[:2], stride)
            patches = jnp.concatenate(taps, axis=-1).reshape(-1, len(total))
            return total + patches.T @ frame[1].reshape(len(patches), -1), None

        zero = jnp.zeros((kernel[..., 0].size, kernel.shape[-1]), jnp.float32)
        return lax.scan(add_frame, zero, (x, grad))[0].reshape(kernel.shape).astype(kernel.dtype)

    if stride == 1:  # the input's gradient is a convolution too, with the kernel turned round
        rest = kernel.shape[0] - 1 - padding[0], kernel.shape[1] - 1 - padding[1]
        x_grad = _fastest_convolve(grad, kernel[::-1, ::-1].swapaxes(2, 3), 1, rest)
    else:
        (x_grad,) = jax.linear_transpose(partial(direct, kernel=kernel), x)(grad)
    return x_grad, lax.platform_dependent(cpu=by_frames, default=by_convolution)


_convolve.defvjp(_convolve_forward, _convolve_backward)


def _channel_mean(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).mean(axis=0)


def plain_normalise_relu(
    x: Array, scale: Array, bias: Array, epsilon: float
) -> tuple[Array, Array, Array]:
    """Batch norm by the batch's own statistics, then ReLU. Also returns mean and variance."""
    wide = x.astype(jnp.float32)
    mean = _channel_mean(wide)
    variance = jnp.maximum(_channel_mean(wide * wide) - mean * mean, 0)
    gain = scale * lax.rsqrt(variance + epsilon)
    y = wide * gain + (bias - mean * gain)
    return jax.nn.relu(y).astype(x.dtype), lax.stop_gradient(mean), lax.stop_gradient(variance)


normalise_relu = jax.custom_vjp(plain_normalise_relu, nondiff_argnums=(3,))


def _normalise_forward(
    x: Array, scale: Array, bias: Array, epsilon: float
) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
    y, mean, variance = plain_normalise_relu(x, scale, bias, epsilon)
    return (y, mean, variance), (x, y, scale, mean, lax.rsqrt(variance + epsilon))


@partial(jax.jit, static_argnums=0)
def _normalise_backward(
    epsilon: float, saved: tuple[Array, ...], grads: tuple[Array, Array, Array]
) -> tuple[Array, Array, Array]:
    x, y, scale, mean, inverse_std = saved  # the next layer keeps y anyway
    wide, gain = x.astype(jnp.float32), scale * inverse_std
    grad = jnp.where(y > 0, grads[0].astype(jnp.float32), 0)
    grad_mean = _channel_mean(grad)
    grad_slope = (_channel_mean(grad * wide) - mean * grad_mean) * inverse_std
    tilt = grad_slope * inverse_std
    x_grad = (grad - wide * tilt + (mean * tilt - grad_mean)) * gain
    count = x.size // x.shape[-1]
    return x_grad.astype(x.dtype), count * grad_slope, count * grad_mean


normalise_relu.defvjp(_normalise_forward, _normalise_backward)


@jax.custom_vjp
def max_pool(x: Array) -> Array:
    """The maximum of each 3x3 window, at stride 2."""
    return reduce(jnp.maximum, windows(x, (3, 3), 2))


def _max_pool_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    y, *views = windows(x, (3, 3), 2)
    winner = jnp.zeros(y.shape, jnp.int8)
    for tap, view in enumerate(views, 1):  # of equal values, the first wins
        y, winner = jnp.maximum(y, view), jnp.where(view > y, tap, winner)
    return y, (winner, x[:0])  # the empty slice carries x's size


def _max_pool_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array]:
    winner, empty = saved
    frames, rows, columns, channels = grad.shape

    def pixels(row_parity: int, column_parity: int) -> Array:
        """The gradient at every other pixel: a gather, where XLA would scatter."""
        total = jnp.zeros((frames, rows + 1, columns + 1, channels), grad.dtype)
        for i, j in product(range(row_parity, 3, 2), range(column_parity, 3, 2)):
            share = jnp.where(winner == 3 * i + j, grad, 0)
            total += jnp.pad(share, ((0, 0), (i // 2, 1 - i // 2), (j // 2, 1 - j // 2), (0, 0)))
        return total

    lines = [jnp.concatenate([pixels(i, 0), pixels(i, 1)], axis=-1) for i in (0, 1)]
    woven = jnp.stack(lines, axis=2).reshape(frames, 2 * rows + 2, 2 * columns + 2, channels)
    return (woven[:, : empty.shape[1], : empty.shape[2]],)


max_pool.defvjp(_max_pool_forward, _max_pool_backward)


def average_pool(x: Array) -> Array:
    """The mean of each 3x3 window, padding counted."""
    views = windows(pad(x, (1, 1)).astype(jnp.float32), (3, 3), 1)
    return (reduce(jnp.add, views) / 9).astype(x.dtype)
