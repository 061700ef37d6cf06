"""Flax's layers with PyTorch's defaults, which the authors' model was built and trained with."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from twoaspect_jax.model import kernels


def pytorch_init(fan_in: int) -> nnx.Initializer:
    """For kernels and biases alike."""
    bound = 1 / math.sqrt(fan_in)

    def init(key: Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return init


def linear(in_features: int, out_features: int, *, rngs: nnx.Rngs) -> nnx.Linear:
    init = pytorch_init(in_features)
    return nnx.Linear(in_features, out_features, kernel_init=init, bias_init=init, rngs=rngs)


def linear_per_token(
    tokens: int, width: int, *, use_bias: bool, rngs: nnx.Rngs, dtype: Any = None
) -> nnx.Einsum:
    """A [width, width] matrix of its own for each token of [rows, tokens, width]."""
    init = pytorch_init(width)
    return nnx.Einsum(
        "nud,ude->nue",
        kernel_shape=(tokens, width, width),
        bias_shape=(tokens, width) if use_bias else None,
        kernel_init=init,
        bias_init=init,
        dtype=dtype,
        rngs=rngs,
    )


def layer_norm(features: int, epsilon: float = 1e-5, *, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """The variance in two passes is more exact, and is the form that XLA makes one kernel of."""
    return nnx.LayerNorm(features, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def batch_norm(features: int, epsilon: float = 1e-5, *, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(features, momentum=0.9, epsilon=epsilon, rngs=rngs)


def attention(
    heads: int, features: int, qkv_features: int = 0, dropout: float = 0, *, rngs: nnx.Rngs
) -> nnx.MultiHeadAttention:
    qkv_features = qkv_features or features
    layer = nnx.MultiHeadAttention(
        heads,
        features,
        qkv_features,
        kernel_init=pytorch_init(features),
        bias_init=pytorch_init(features),
        out_kernel_init=pytorch_init(qkv_features),
        out_bias_init=pytorch_init(qkv_features),
        dropout_rate=dropout,
        broadcast_dropout=False,
        decode=False,
        rngs=rngs,
    )
    layer.key.bias = None  # it would shift all of a query's scores alike, which softmax ignores
    return layer


class ConvBlock(nnx.Module):
    """Convolution, batch norm, activation. `padded` may be "SAME", for TensorFlow's padding."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: tuple[int, int],
        *,
        strides: int = 1,
        padded: bool | str = True,
        groups: int = 1,
        activation: Callable[[Array], Array] = nnx.relu,
        epsilon: float = 1e-5,
        rngs: nnx.Rngs,
    ):
        even = tuple(size // 2 if padded else 0 for size in kernel_size)
        self.conv = nnx.Conv(
            in_features,
            out_features,
            kernel_size,
            strides,
            padding=padded if isinstance(padded, str) else even,
            feature_group_count=groups,
            use_bias=False,  # batch norm would remove it
            kernel_init=pytorch_init(math.prod(kernel_size) * in_features // groups),
            rngs=rngs,
        )
        self.bn = batch_norm(out_features, epsilon, rngs=rngs)
        self.activation = activation

    def __call__(self, x: Array, pooled: bool = False) -> Array:
        """With `pooled`, a 3x3 max pool follows; the activation must then be ReLU."""
        if pooled:
            assert self.activation is nnx.relu
            return kernels.batch_norm_max_pool(self.bn, self.conv(x))
        return self.activate(self.conv(x))

    def activate(self, x: Array) -> Array:
        return kernels.batch_norm_activate(self.bn, x, self.activation)


def open_branches(x: Array, *blocks: ConvBlock, after_pool: ConvBlock) -> list[Array]:
    """Each 1x1 block on x, and last `after_pool` on x's 3x3 average pool.

    Their convolutions run as one. The pool commutes with them, so it follows, on fewer channels.
    """
    blocks = *blocks, after_pool
    *parts, pooled = kernels.convolve_together(x, [block.conv for block in blocks])
    parts.append(kernels.average_pool(pooled))
    return [block.activate(part) for block, part in zip(blocks, parts, strict=True)]
