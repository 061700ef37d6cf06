"""Convolutions of [frames, rows, columns, channels] maps by [rows, columns, in, out] kernels."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate, product
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from twoaspect_jax.model.kernels.depthwise import Padding, Strides, convolve_depthwise, pad_map
from twoaspect_jax.model.kernels.pooling import pad_by_one, windows

LAYOUT = "NHWC", "HWIO", "NHWC"
NO_PADDING = ((0, 0), (0, 0))
SMALL_MAP = 49  # pixels, up to which a CPU is faster at a matrix product than at a convolution
CACHED_WINDOWS = 1300  # whose patches stay in a CPU's cache; a whole batch's would not


def accelerator_convolution(
    x: Array, kernel: Array, strides: Any, padding: Any, **rest: Any
) -> Array:
    """What an nnx.Conv calls in place of lax's, which still does all whose windows overlap."""
    dense = _is_plain(x, rest) and rest["feature_group_count"] == 1
    if dense and _is_tiled(kernel, strides, _edges(x, kernel, strides, padding)):
        return convolve_patches(x, kernel)
    return lax.conv_general_dilated(x, kernel, strides, padding, **rest)


def cpu_convolution(x: Array, kernel: Array, strides: Any, padding: Any, **rest: Any) -> Array:
    """The same, with faster gradients and depthwise convolutions than XLA has for a CPU."""
    groups = rest["feature_group_count"]
    if _is_plain(x, rest):
        edges = _edges(x, kernel, strides, padding)
        if 1 < groups == x.shape[-1] == kernel.shape[-1]:
            return convolve_depthwise(x, kernel, tuple(strides), edges)
        if groups == 1 and not _is_tiled(kernel, strides, edges):
            if x.shape[1] * x.shape[2] <= SMALL_MAP:
                patches = _patches(x, kernel, tuple(strides), edges)
                return convolve_patches(patches, kernel.reshape(1, 1, -1, kernel.shape[-1]))
            return _convolve(x, kernel, tuple(strides), edges)
    return accelerator_convolution(x, kernel, strides, padding, **rest)


def _is_plain(x: Array, options: dict[str, Any]) -> bool:
    undilated = options["lhs_dilation"] == options["rhs_dilation"] == (1, 1)
    own_precision = options["precision"] or options.get("preferred_element_type")
    return x.ndim == 4 and undilated and not own_precision


def _is_tiled(kernel: Array, strides: Strides, padding: Padding) -> bool:
    return padding == NO_PADDING and tuple(strides) == kernel.shape[:2]


def _edges(x: Array, kernel: Array, strides: Strides, padding: Any) -> Padding:
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    return tuple((int(before), int(after)) for before, after in padding)


def _patches(x: Array, kernel: Array, strides: Strides, padding: Padding) -> Array:
    """Each window's pixels, along the channels."""
    return jnp.concatenate(windows(pad_map(x, padding), kernel.shape[:2], strides), axis=-1)


def plain_convolve(x: Array, kernel: Array, strides: Strides, padding: Padding) -> Array:
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=LAYOUT)


def convolve_patches(x: Array, kernel: Array) -> Array:
    """Where windows do not overlap, as at 1x1, a convolution is one matrix product."""
    height, width, channels, features = kernel.shape
    rows, columns = x.shape[1] // height, x.shape[2] // width
    x = x[:, : rows * height, : columns * width]
    if height > 1:
        x = x.reshape(-1, rows, height, columns, width * channels).swapaxes(2, 3)
    y = x.reshape(-1, height * width * channels) @ kernel.reshape(-1, features).astype(x.dtype)
    return y.reshape(-1, rows, columns, features)


def convolve_together(x: Array, layers: Sequence[nnx.Conv]) -> list[Array]:
    """[layer(x) for layer in layers], for 1x1 layers without a bias. It reads x once."""
    kernel = jnp.concatenate([layer.kernel[...] for layer in layers], axis=-1)
    # Without the barrier, a GPU rounds each layer's kernel and sums its gradient apart.
    merged = convolve_patches(x, lax.optimization_barrier(kernel.astype(x.dtype)))
    ends = list(accumulate(layer.out_features for layer in layers))
    return jnp.split(merged, ends[:-1], axis=-1)


def convolve_scaled(x: Array, gains: Array, taps: Array) -> Array:
    """For each u, the padded 3x3 convolution of x * gains[..., u] by taps[:, :, :, u].

    Takes gains [frames, rows, columns, U] and taps [channels, 3, 3, U, D], and gives U * D
    channels. A gain is one number a pixel, so it commutes with the mixing of channels: x is
    multiplied once by all taps, and the products are scaled, shifted and added. The U scaled copies
    of x never exist.
    """
    _, rows, columns, channels = x.shape
    products = jnp.split(convolve_patches(x, taps.reshape(1, 1, channels, -1)), 9, axis=-1)
    gains = jnp.repeat(gains, taps.shape[-1], axis=-1)
    shifted = [
        pad_by_one(tap * gains)[:, i : i + rows, j : j + columns]
        for (i, j), tap in zip(product(range(3), range(3)), products, strict=True)
    ]
    return reduce(jnp.add, shifted).astype(x.dtype)


_convolve = jax.custom_vjp(plain_convolve, nondiff_argnums=(2, 3))


def _convolve_forward(
    x: Array, kernel: Array, strides: Strides, padding: Padding
) -> tuple[Array, tuple[Array, Array]]:
    return plain_convolve(x, kernel, strides, padding), (x, kernel)


@partial(jax.jit, static_argnums=(0, 1))  # layers of one shape are traced once
def _convolve_backward(
    strides: Strides, padding: Padding, saved: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    x, kernel = saved

    # XLA's kernel for the weights' gradient runs at a fifth of a matrix product's speed.
    def add_group(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        pixels, pixel_grads = group
        patches = _patches(pixels, kernel, strides, padding).reshape(-1, len(total))
        return total + patches.T @ pixel_grads.reshape(len(patches), -1), None

    most = max(CACHED_WINDOWS // (grad.shape[1] * grad.shape[2]), 1)
    frames = max(n for n in range(1, most + 1) if len(x) % n == 0)
    groups = x.reshape(-1, frames, *x.shape[1:]), grad.reshape(-1, frames, *grad.shape[1:])
    zero = jnp.zeros((kernel[..., 0].size, kernel.shape[-1]), jnp.float32)
    total, _ = lax.scan(add_group, zero, groups)

    if strides == (1, 1):  # the input's gradient is a convolution too, with the kernel turned round
        sides = zip(kernel.shape, padding, strict=False)
        rest = tuple((size - 1 - before, size - 1 - after) for size, (before, after) in sides)
        x_grad = plain_convolve(grad, kernel[::-1, ::-1].swapaxes(2, 3), strides, rest)
    else:
        convolve = partial(plain_convolve, kernel=kernel, strides=strides, padding=padding)
        (x_grad,) = jax.linear_transpose(convolve, x)(grad)
    return x_grad, total.reshape(kernel.shape).astype(kernel.dtype)


_convolve.defvjp(_convolve_forward, _convolve_backward)
