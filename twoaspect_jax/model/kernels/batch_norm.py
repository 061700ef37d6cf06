"""Batch norm and ReLU as one step, whose gradient keeps and reads less than the automatic one."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax


def batch_norm_relu(layer: nnx.BatchNorm, x: Array) -> Array:
    """relu(layer(x)), except that the running variance is the unbiased one, as in PyTorch."""
    if layer.use_running_average:
        return nnx.relu(layer(x))
    assert layer.scale is not None and layer.bias is not None
    y, mean, variance = normalise_relu(x, layer.scale[...], layer.bias[...], layer.epsilon)
    count = x.size // x.shape[-1]
    unbiased = variance * (count / max(count - 1, 1))
    layer.mean[...] = layer.momentum * layer.mean[...] + (1 - layer.momentum) * mean
    layer.var[...] = layer.momentum * layer.var[...] + (1 - layer.momentum) * unbiased
    return y


def _channel_mean(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).mean(axis=0)


def plain_normalise_relu(
    x: Array, scale: Array, bias: Array, epsilon: float
) -> tuple[Array, Array, Array]:
    """Batch norm by the batch's own statistics, then ReLU. Also returns mean and variance."""
    wide = x.astype(jnp.float32)
    mean = _channel_mean(wide)
    variance = jnp.maximum(_channel_mean(wide * wide) - mean * mean, 0)
    gain = scale * lax.rsqrt(variance + epsilon)
    y = wide * gain + (bias - mean * gain)
    return jax.nn.relu(y).astype(x.dtype), lax.stop_gradient(mean), lax.stop_gradient(variance)


normalise_relu = jax.custom_vjp(plain_normalise_relu, nondiff_argnums=(3,))


def _normalise_forward(
    x: Array, scale: Array, bias: Array, epsilon: float
) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
    y, mean, variance = plain_normalise_relu(x, scale, bias, epsilon)
    return (y, mean, variance), (x, y, scale, mean, lax.rsqrt(variance + epsilon))


@partial(jax.jit, static_argnums=0)
def _normalise_backward(
    epsilon: float, saved: tuple[Array, ...], grads: tuple[Array, Array, Array]
) -> tuple[Array, Array, Array]:
    x, y, scale, mean, inverse_std = saved  # the next layer keeps y anyway
    wide, gain = x.astype(jnp.float32), scale * inverse_std
    grad = jnp.where(y > 0, grads[0].astype(jnp.float32), 0)
    grad_mean = _channel_mean(grad)
    grad_slope = (_channel_mean(grad * wide) - mean * grad_mean) * inverse_std
    tilt = grad_slope * inverse_std
    x_grad = (grad - wide * tilt + (mean * tilt - grad_mean)) * gain
    count = x.size // x.shape[-1]
    return x_grad.astype(x.dtype), count * grad_slope, count * grad_mean


normalise_relu.defvjp(_normalise_forward, _normalise_backward)
