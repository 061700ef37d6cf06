"""Batch norm and its activation as one step, whose gradient keeps and reads less than JAX's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from twoaspect_jax.model.kernels.pooling import max_pool, max_pool_winners, unpool

Activation = Callable[[Array], Array]
Normalised = tuple[Array, Array, Array]  # the result, the batch's mean and its variance


def batch_norm_activate(layer: nnx.BatchNorm, x: Array, activation: Activation = nnx.relu) -> Array:
    """activation(layer(x)), but the running variance is the unbiased one, as in PyTorch."""
    if layer.use_running_average:
        return activation(layer(x))
    return _train(layer, x, activation, pooled=False)


def batch_norm_max_pool(layer: nnx.BatchNorm, x: Array) -> Array:
    """max_pool(relu(layer(x))). Training pools first, and normalises a quarter of the pixels."""
    if layer.use_running_average:
        return max_pool(nnx.relu(layer(x)))
    return _train(layer, x, nnx.relu, pooled=True)


def _train(layer: nnx.BatchNorm, x: Array, activation: Activation, pooled: bool) -> Array:
    assert layer.scale is not None and layer.bias is not None
    scale, bias = layer.scale[...], layer.bias[...]
    y, mean, variance = _normalise(x, scale, bias, layer.epsilon, activation, pooled)
    count = x.size // x.shape[-1]
    unbiased = variance * (count / max(count - 1, 1))
    layer.mean[...] = layer.momentum * layer.mean[...] + (1 - layer.momentum) * mean
    layer.var[...] = layer.momentum * layer.var[...] + (1 - layer.momentum) * unbiased
    return y


def _channel_sums(x: Array, factor: Array) -> tuple[Array, Array]:
    """Of x and of x * factor. An accelerator does both in one kernel; a CPU's is slow at that."""

    def apart(*terms: Array) -> Any:
        return tuple(term.sum(axis=0) for term in terms)

    def together(*terms: Array) -> Any:
        return lax.reduce(terms, (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), [0])

    terms = [term.reshape(-1, x.shape[-1]) for term in (x, x * factor)]
    return lax.platform_dependent(*terms, cpu=apart, default=together)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _normalise(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation, pooled: bool
) -> Normalised:
    """By the batch's own statistics. Their returned copies pass no gradient."""
    return _forward(x, scale, bias, epsilon, activation, pooled)[0]


@partial(jax.jit, static_argnums=(3, 4, 5))  # layers of one shape are traced once
def _forward(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation, pooled: bool
) -> tuple[Normalised, tuple[Any, ...]]:
    wide, count = x.astype(jnp.float32), x.size // x.shape[-1]
    mean, mean_square = (total / count for total in _channel_sums(wide, wide))
    variance = jnp.maximum(mean_square - mean * mean, 0)
    inverse_std = lax.rsqrt(variance + epsilon)
    gain = scale * inverse_std
    shift = bias - mean * gain
    kept, winners = x, None
    if pooled:  # where the norm turns x over, the lowest pixel wins
        sign = jnp.where(scale < 0, -1, 1).astype(x.dtype)
        highest, winners = max_pool_winners(sign * x)
        kept = sign * highest
    y = activation(kept * gain + shift).astype(x.dtype)
    return (y, mean, variance), (x, kept, winners, gain, shift, mean, inverse_std)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _backward(
    epsilon: float, activation: Activation, pooled: bool, saved: tuple[Any, ...], grads: Normalised
) -> tuple[Array, Array, Array]:
    x, kept, winners, gain, shift, mean, inverse_std = saved

    def before_activation(shift: Array) -> Array:
        normalised, grad = kept * gain + shift, grads[0].astype(jnp.float32)
        if activation is nnx.relu:  # XLA would store a mask of booleans, since they are small
            return grad * jnp.maximum(jnp.sign(normalised), 0)
        return jax.vjp(activation, normalised)[1](grad)[0]

    # Each reader works this out anew. If XLA saw that they are alike, it would store it.
    summed, grad = map(before_activation, lax.optimization_barrier((shift, shift)))
    bias_grad, moment = _channel_sums(summed, kept)
    scale_grad = (moment - mean * bias_grad) * inverse_std
    if pooled:
        grad = unpool(grad.astype(x.dtype), winners, x.shape)
    count = x.size // x.shape[-1]
    tilt = scale_grad * inverse_std / count
    x_grad = (grad - x * tilt + (mean * tilt - bias_grad / count)) * gain
    return x_grad.astype(x.dtype), scale_grad, bias_grad


_normalise.defvjp(_forward, _backward)
