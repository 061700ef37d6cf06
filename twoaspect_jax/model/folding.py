"""For inference: each ConvBlock's batch norm moves into its convolution."""

from typing import Any

from flax import nnx
from jax import Array, lax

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
        self.size, self.padding = conv.kernel_size, conv.padding

    def __call__(self, x: Array) -> Array:
        kernels = [kernel[...] for kernel in self.kernels]
        return winograd.convolve(x, kernels, self.size, self.padding)


def fold_batch_norm(model: nnx.Module, use_winograd: bool) -> None:
    blocks: list[Any] = [m for _, m in nnx.iter_modules(model) if isinstance(m, ConvBlock)]
    for block in blocks:
        conv, bn = block.conv, block.bn
        gain = bn.scale[...] * lax.rsqrt(bn.var[...] + bn.epsilon)
        conv.kernel = nnx.Param((conv.kernel[...] * gain).astype(conv.dtype or gain.dtype))
        block.bn = Shift((bn.bias[...] - bn.mean[...] * gain).astype(conv.kernel.dtype))
        dense = conv.strides == 1 and conv.feature_group_count == 1
        if use_winograd and dense and conv.kernel_size != (1, 1):
            block.conv = WinogradConv(conv)
