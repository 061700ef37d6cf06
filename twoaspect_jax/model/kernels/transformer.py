"""The steps of a Transformer block that JAX's own versions take longer over."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax


def gelu(x: Array) -> Array:
    """Exact GELU, through erf: jax.nn.gelu's erfc costs several times as much on CPU."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + lax.erf(wide / math.sqrt(2)))).astype(x.dtype)


def dot_product_attention(query: Array, key: Array, value: Array, **options: Any) -> Array:
    """What an nnx.MultiHeadAttention calls in place of Flax's, which still does masks and dropout.

    Heads come before tokens here, so that both products are plain batched ones.
    """
    drops = options["dropout_rate"] and not options["deterministic"]
    masked = options["mask"] is not None or options.get("is_causal")
    if drops or masked or options["module"] or query.shape[-2] != key.shape[-2]:
        return nnx.dot_product_attention(query, key, value, **options)
    query, key, value = (x.swapaxes(-2, -3) for x in (query, key, value))
    scores = (query / math.sqrt(query.shape[-1])) @ key.swapaxes(-1, -2)
    weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(value.dtype)
    return (weights @ value).swapaxes(-2, -3)
