"""Layers with PyTorch's conventions. Parameters are float32; the input sets the precision."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from twoaspect_jax.model import ops, winograd

# Draws a parameter of a shape from [-bound, bound]. NumPy does it, so nothing is compiled.
Init = Callable[[tuple[int, ...], float], np.ndarray]

MOMENTUM = 0.9  # the share of a running statistic that a step keeps


def random_init(seed: int) -> Init:
    rng = np.random.default_rng(seed)
    return lambda shape, bound: (2 * rng.random(shape, np.float32) - 1) * np.float32(bound)


def blank_init(shape: tuple[int, ...], bound: float) -> np.ndarray:
    """For a model whose weights are about to be loaded."""
    return np.zeros(shape, np.float32)


def weight(init: Init, shape: tuple[int, ...], fan_in: int) -> nnx.Param:
    return nnx.Param(init(shape, 1 / math.sqrt(fan_in)))


def constant(shape: int | tuple[int, ...], value: float) -> nnx.Param:
    return nnx.Param(np.full(shape, value, np.float32))


@dataclass(frozen=True)
class Mode:
    """How one forward pass behaves. The default is evaluation."""

    batch_statistics: bool = False
    dropout: nnx.Rngs | None = None
    rematerialise: bool = False

    def drop(self, x: Array, rate: float) -> Array:
        if self.dropout is None:
            return x
        return nnx.Dropout(rate)(x, deterministic=False, rngs=self.dropout)

    def chain(self, x: Array, *layers: Callable[[Array, "Mode"], Array]) -> Array:
        for layer in layers:
            x = layer(x, self)
        return x

    def run(self, x: Array, *blocks: Callable[[Array, "Mode"], Array]) -> Array:
        """Chains a backbone's blocks, whose activations may be recomputed instead of kept."""
        if not self.rematerialise:
            return self.chain(x, *blocks)
        for block in blocks:
            x = nnx.remat(lambda block, x: block(x, Mode(self.batch_statistics)))(block, x)
        return x


EVALUATION = Mode()


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, init: Init, bias: bool = True):
        self.kernel = weight(init, (inputs, outputs), inputs)
        self.bias = weight(init, (outputs,), inputs) if bias else None

    def __call__(self, x: Array) -> Array:
        y = x.reshape(-1, x.shape[-1]) @ self.kernel[...].astype(x.dtype)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        return y.reshape(*x.shape[:-1], -1)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float = 1e-5):
        self.scale, self.bias, self.epsilon = constant(width, 1), constant(width, 0), epsilon

    def __call__(self, x: Array) -> Array:
        centred = x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
        standard = centred * lax.rsqrt(
            (centred * centred).mean(axis=-1, keepdims=True) + self.epsilon
        )
        return (standard * self.scale[...] + self.bias[...]).astype(x.dtype)


class NormReLU(nnx.Module):
    """Batch norm over the last axis, then ReLU."""

    def __init__(self, width: int, epsilon: float = 1e-5):
        self.scale, self.bias, self.epsilon = constant(width, 1), constant(width, 0), epsilon
        self.mean = nnx.BatchStat(np.zeros(width, np.float32))
        self.variance = nnx.BatchStat(np.ones(width, np.float32))

    def affine(self) -> tuple[Array, Array]:
        """The gain and shift that the running statistics amount to."""
        gain = self.scale[...] * lax.rsqrt(self.variance[...] + self.epsilon)
        return gain, self.bias[...] - self.mean[...] * gain

    def __call__(self, x: Array, mode: Mode) -> Array:
        if not mode.batch_statistics:
            gain, shift = self.affine()
            return jax.nn.relu(x * gain + shift).astype(x.dtype)
        y, mean, variance = ops.normalise_relu(x, self.scale[...], self.bias[...], self.epsilon)
        count = x.size // x.shape[-1]
        unbiased = variance * (count / max(count - 1, 1))  # as PyTorch keeps it
        self.mean.set_value(MOMENTUM * self.mean[...] + (1 - MOMENTUM) * mean)
        self.variance.set_value(MOMENTUM * self.variance[...] + (1 - MOMENTUM) * unbiased)
        return y


class BiasReLU(nnx.Module):
    def __init__(self, bias: Array | np.ndarray):
        self.bias = nnx.Param(bias)

    def __call__(self, x: Array, mode: Mode) -> Array:
        return jax.nn.relu(x + self.bias[...].astype(x.dtype))


class ConvUnit(nnx.Module):
    """Convolution, batch norm, ReLU. It has no bias of its own: batch norm would remove it."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: tuple[int, int],
        init: Init,
        *,
        stride: int = 1,
        padded: bool = True,
        epsilon: float = 1e-5,
    ):
        self.kernel: Any = weight(init, (*size, inputs, outputs), math.prod(size) * inputs)
        self.norm: NormReLU | BiasReLU = NormReLU(outputs, epsilon)
        self.size, self.stride = size, stride
        self.padding = (size[0] // 2, size[1] // 2) if padded else (0, 0)

    def __call__(self, x: Array, mode: Mode) -> Array:
        if isinstance(self.kernel, nnx.List):
            kernels = [kernel[...].astype(x.dtype) for kernel in self.kernel]
            return self.norm(ops.convolve_in_tiles(x, kernels, self.size, self.padding), mode)
        return self.norm(ops.convolve(x, self.kernel[...], self.stride, self.padding), mode)

    def fold(self, tiled: bool) -> None:
        """For inference: moves batch norm into the kernel, and transforms that if `tiled`."""
        assert isinstance(self.norm, NormReLU)
        gain, shift = self.norm.affine()
        kernel = self.kernel[...] * gain
        self.kernel, self.norm = nnx.Param(kernel), BiasReLU(shift)
        if tiled and self.stride == 1 and self.size != (1, 1):
            self.kernel = nnx.List(map(nnx.Param, winograd.transform_kernel(kernel)))


def fold_batch_norm(model: nnx.Module, tiled: bool) -> None:
    for _, unit in list(nnx.iter_modules(model)):
        if isinstance(unit, ConvUnit):
            unit.fold(tiled)


class Attention(nnx.Module):
    """Keys have no bias: it would shift all of a query's scores alike, which softmax ignores."""

    def __init__(self, width: int, inner_width: int, heads: int, init: Init, dropout: float = 0):
        self.query = Linear(width, inner_width, init)
        self.key = Linear(width, inner_width, init, bias=False)
        self.value = Linear(width, inner_width, init)
        self.out = Linear(inner_width, width, init)
        self.heads, self.dropout = heads, dropout

    def __call__(self, queries: Array, tokens: Array, mode: Mode = EVALUATION) -> Array:
        """[frames or 1, queries, width] attend over [frames, tokens, width]."""

        def split(x: Array) -> Array:  # to [frames, heads, tokens, head width]
            return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)

        query, key, value = map(split, (self.query(queries), self.key(tokens), self.value(tokens)))
        scores = (query / math.sqrt(query.shape[-1])) @ key.swapaxes(2, 3)
        shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(value.dtype)
        mixed = (mode.drop(shares, self.dropout) if self.dropout else shares) @ value
        return self.out(mixed.swapaxes(1, 2).reshape(tokens.shape[0], queries.shape[1], -1))


def gelu(x: Array) -> Array:
    """Exact GELU, through erf: jax.nn.gelu's erfc costs several times as much on CPU."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + lax.erf(wide / math.sqrt(2)))).astype(x.dtype)
