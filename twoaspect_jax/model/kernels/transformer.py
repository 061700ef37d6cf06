"""The steps of a Transformer block that JAX's own versions take longer over."""

import math
from functools import partial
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
    if not _is_plain(query, key, options):
        return nnx.dot_product_attention(query, key, value, **options)
    query, key, value = (x.swapaxes(-2, -3) for x in (query, key, value))
    scores = (query / math.sqrt(query.shape[-1])) @ key.swapaxes(-1, -2)
    weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(value.dtype)
    return (weights @ value).swapaxes(-2, -3)


def fused_attention(query: Array, key: Array, value: Array, **options: Any) -> Array:
    """The same through cuDNN, which never stores the scores, for the shapes that it takes."""
    width, half = query.shape[-1], query.dtype in (jnp.bfloat16, jnp.float16)
    fits = half and query.ndim == 4 and width % 8 == 0 and width <= 128
    if fits and _is_plain(query, key, options):
        return _cudnn_attention(query, key, value)
    return dot_product_attention(query, key, value, **options)


@jax.custom_vjp
def _cudnn_attention(query: Array, key: Array, value: Array) -> Array:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


def attend_in_pairs(query: Array, key: Array, value: Array, implementation: Any = "cudnn") -> Array:
    """JAX refuses cuDNN's gradient for an odd number of tokens, so this adds a masked one."""
    lengths = jnp.full(len(key), key.shape[1]) if key.shape[1] % 2 else None
    even = [jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (query, key, value)]
    attend = partial(jax.nn.dot_product_attention, implementation=implementation)
    return attend(*even, key_value_seq_lengths=lengths)[:, : query.shape[1]]


_cudnn_attention.defvjp(partial(jax.vjp, attend_in_pairs), lambda pull_back, grad: pull_back(grad))


def _is_plain(query: Array, key: Array, options: dict[str, Any]) -> bool:
    drops = options["dropout_rate"] and not options["deterministic"]
    masked = options["mask"] is not None or options.get("is_causal")
    return not (drops or masked or options["module"]) and query.shape[-2] == key.shape[-2]
