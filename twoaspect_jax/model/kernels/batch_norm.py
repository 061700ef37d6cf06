"""Batch norm and its activation as one step, whose gradient keeps and reads less than JAX's own."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

Activation = Callable[[Array], Array]


def batch_norm_activate(layer: nnx.BatchNorm, x: Array, activation: Activation = nnx.relu) -> Array:
    """activation(layer(x)), but the running variance is the unbiased one, as in PyTorch."""
    if layer.use_running_average:
        return activation(layer(x))
    assert layer.scale is not None and layer.bias is not None
    y, mean, variance = normalise(x, layer.scale[...], layer.bias[...], layer.epsilon, activation)
    count = x.size // x.shape[-1]
    unbiased = variance * (count / max(count - 1, 1))
    layer.mean[...] = layer.momentum * layer.mean[...] + (1 - layer.momentum) * mean
    layer.var[...] = layer.momentum * layer.var[...] + (1 - layer.momentum) * unbiased
    return y


def _channel_mean(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).mean(axis=0)


def plain_normalise(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation
) -> tuple[Array, Array, Array]:
    """By the batch's own statistics, and then activated. Also returns mean and variance."""
    wide = x.astype(jnp.float32)
    mean = _channel_mean(wide)
    variance = jnp.maximum(_channel_mean(wide * wide) - mean * mean, 0)
    gain = scale * lax.rsqrt(variance + epsilon)
    y = wide * gain + (bias - mean * gain)
    return activation(y).astype(x.dtype), lax.stop_gradient(mean), lax.stop_gradient(variance)


normalise = jax.custom_vjp(plain_normalise, nondiff_argnums=(3, 4))


def _normalise_forward(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation
) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
    y, mean, variance = plain_normalise(x, scale, bias, epsilon, activation)
    return (y, mean, variance), (x, y, scale, bias, mean, lax.rsqrt(variance + epsilon))


@partial(jax.jit, static_argnums=(0, 1))
def _normalise_backward(
    epsilon: float,
    activation: Activation,
    saved: tuple[Array, ...],
    grads: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array]:
    x, y, scale, bias, mean, inverse_std = saved
    wide, gain, grad = x.astype(jnp.float32), scale * inverse_std, grads[0].astype(jnp.float32)
    if activation is nnx.relu:
        grad = jnp.where(y > 0, grad, 0)  # the next layer keeps y anyway
    else:
        # Written unlike the forward pass, or XLA would keep that one's results to use them here.
        (grad,) = jax.vjp(activation, (wide - mean) * gain + bias)[1](grad)
    grad_mean = _channel_mean(grad)
    grad_slope = (_channel_mean(grad * wide) - mean * grad_mean) * inverse_std
    tilt = grad_slope * inverse_std
    x_grad = (grad - wide * tilt + (mean * tilt - grad_mean)) * gain
    count = x.size // x.shape[-1]
    return x_grad.astype(x.dtype), count * grad_slope, count * grad_mean


normalise.defvjp(_normalise_forward, _normalise_backward)
