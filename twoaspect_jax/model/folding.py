"""For inference: batch norms move into their convolutions, and a CPU's kernels are transformed."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from twoaspect_jax.model.backbones import vgg
from twoaspect_jax.model.kernels import winograd
from twoaspect_jax.model.layers import ConvBlock


class Shift(nnx.Module):
    """What is left of a batch norm whose gain is in the kernel before it."""

    use_running_average = True

    def __init__(self, shift: Array):
        self.shift = nnx.Param(shift)

    def __call__(self, x: Array) -> Array:
        return x + self.shift[...]


class WinogradConv(nnx.Module):
    def __init__(self, conv: Any):
        self.kernels = nnx.List(map(nnx.Param, winograd.transform_kernel(conv.kernel[...])))
        self.size, self.bias = conv.kernel_size, conv.bias
        same = tuple(size // 2 for size in self.size)
        self.padding = same if conv.padding == "SAME" else conv.padding

    def __call__(self, x: Array) -> Array:
        kernels = [kernel[...] for kernel in self.kernels]
        y = winograd.convolve(x, kernels, self.size, self.padding)
        return y if self.bias is None else y + self.bias[...]


def fold_batch_norm(model: nnx.Module) -> None:
    blocks: list[Any] = [m for _, m in nnx.iter_modules(model) if isinstance(m, ConvBlock)]
    for block in blocks:
        conv, bn = block.conv, block.bn
        gain = bn.scale[...] * lax.rsqrt(bn.var[...] + bn.epsilon)
        conv.kernel = nnx.Param((conv.kernel[...] * gain).astype(conv.dtype or gain.dtype))
        block.bn = Shift((bn.bias[...] - bn.mean[...] * gain).astype(conv.kernel.dtype))


def tune_for_cpu(model: nnx.Module) -> None:
    """In this package's own blocks, whose layers nothing else reads. For float32 alone."""
    block: Any
    for _, block in list(nnx.iter_modules(model)):
        if isinstance(block, ConvBlock):
            block.conv = _faster(block.conv)
            if block.activation is nnx.silu:
                block.activation = _silu
        elif isinstance(block, vgg.Stage):
            block.convs = nnx.List(map(_faster, block.convs))


def _silu(x: Array) -> Array:
    """XLA would give the sigmoid a pass over the map of its own."""
    half = x / 2
    return half + half * jnp.tanh(half)


def _faster(conv: nnx.Conv) -> Any:
    """On a picture's three channels, the transforms would cost more than they save."""
    dense = conv.strides == 1 and conv.feature_group_count == 1 and conv.in_features > 3
    return WinogradConv(conv) if dense and conv.kernel_size != (1, 1) else conv
