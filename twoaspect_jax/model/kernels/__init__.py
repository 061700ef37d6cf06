"""Faster ways to compute what Flax's layers compute. docs/performance.md has each one's gain.

tests/test_kernels.py checks their values and gradients against the stock ones.
"""

from typing import Any

from flax import nnx
from jax import lax

from twoaspect_jax.hardware import AMPERE, nvidia_generation
from twoaspect_jax.model.kernels.batch_norm import batch_norm_activate, batch_norm_max_pool
from twoaspect_jax.model.kernels.convolution import (
    accelerator_convolution,
    convolve_scaled,
    convolve_together,
    cpu_convolution,
)
from twoaspect_jax.model.kernels.linear import matrix_product
from twoaspect_jax.model.kernels.pooling import average_pool, max_pool
from twoaspect_jax.model.kernels.transformer import dot_product_attention, fused_attention, gelu

__all__ = [
    "average_pool",
    "batch_norm_activate",
    "batch_norm_max_pool",
    "convolve_scaled",
    "convolve_together",
    "gelu",
    "install",
    "max_pool",
]


def install(model: nnx.Module, device: Any) -> None:
    """Puts the device's kernels behind a model's stock layers, through their hooks."""
    on_cpu = device.platform == "cpu"
    convolution = cpu_convolution if on_cpu else accelerator_convolution
    attention = fused_attention if nvidia_generation(device) >= AMPERE else dot_product_attention
    layer: Any
    for _, layer in nnx.iter_modules(model):
        if getattr(layer, "conv_general_dilated", None) is lax.conv_general_dilated:
            layer.conv_general_dilated = convolution
        if getattr(layer, "attention_fn", None) is nnx.dot_product_attention:
            layer.attention_fn = attention
        linear = isinstance(layer, nnx.Linear | nnx.LinearGeneral)
        if on_cpu and linear and layer.dot_general in (None, lax.dot_general):
            layer.dot_general = matrix_product
