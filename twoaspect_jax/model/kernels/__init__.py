"""Faster ways to compute what Flax's layers compute. docs/performance.md has each one's gain.

tests/test_kernels.py checks their values and gradients against the stock ones.
"""

from typing import Any

from flax import nnx
from jax import lax

from twoaspect_jax.model.kernels.batch_norm import batch_norm_activate
from twoaspect_jax.model.kernels.convolution import (
    conv_general_dilated,
    convolve_scaled,
    convolve_together,
)
from twoaspect_jax.model.kernels.pooling import average_pool, max_pool
from twoaspect_jax.model.kernels.transformer import dot_product_attention, gelu

__all__ = [
    "average_pool",
    "batch_norm_activate",
    "convolve_scaled",
    "convolve_together",
    "gelu",
    "install",
    "max_pool",
]


def install(model: nnx.Module) -> None:
    """Puts kernels behind a model's stock layers, through the hooks that Flax gives those."""
    layer: Any
    for _, layer in nnx.iter_modules(model):
        if getattr(layer, "conv_general_dilated", None) is lax.conv_general_dilated:
            layer.conv_general_dilated = conv_general_dilated
        if getattr(layer, "attention_fn", None) is nnx.dot_product_attention:
            layer.attention_fn = dot_product_attention
