"""LoRA (Hu et al., arXiv 2106.09685): a Transformer's kernels W train only as W + A B, of low rank.

It is a way to train, and no part of the model, whose saved kernels are the sums.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.model.assembly import BACKBONE, Weights, path_name
from twoaspect_jax.model.kernels.linear import as_matrices
from twoaspect_jax.model.network import TwoAspect

DOWN, UP = "/lora_a", "/lora_b"  # after a kernel's path


def adaptable_layers(model: TwoAspect) -> dict[str, Any]:
    """By their kernels' paths: every linear layer of a backbone that has attention."""
    layers = {path_name(path): layer for path, layer in nnx.iter_modules(model.backbone)}
    if not any(isinstance(layer, nnx.MultiHeadAttention) for layer in layers.values()):
        return {}
    return {
        f"{BACKBONE}{name}/kernel": layer
        for name, layer in layers.items()
        if isinstance(layer, nnx.Linear | nnx.LinearGeneral)
    }


def initial_factors(model: TwoAspect, rank: int, seed: int) -> Weights:
    """B is zero, so training starts from the weights as they are."""
    rng, factors = np.random.default_rng(seed), {}
    for name, layer in adaptable_layers(model).items():
        inputs, outputs = int(np.prod(layer.in_features)), int(np.prod(layer.out_features))
        down = rng.uniform(-1, 1, (inputs, rank)) / math.sqrt(inputs)
        factors[name + DOWN] = down.astype(np.float32)
        factors[name + UP] = np.zeros((rank, outputs), np.float32)
    return factors


def factors_in(weights: Weights) -> Weights:
    return {name: array for name, array in weights.items() if name.endswith((DOWN, UP))}


def adapted(weights: Weights) -> list[str]:
    """The paths of the kernels whose factors are among these."""
    return [name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)]


def merge(weights: Weights) -> Weights:
    """The model's weights, from those with factors. Takes NumPy's arrays or JAX's."""
    merged = dict(weights)
    for name in adapted(weights):
        change = merged.pop(name + DOWN) @ merged.pop(name + UP)
        merged[name] = weights[name] + change.reshape(weights[name].shape)
    return merged


def attach(model: TwoAspect, params: Weights) -> None:
    """For a model with merged weights: sends each layer's gradient straight to its factors."""
    layers = adaptable_layers(model)
    for name in adapted(params):
        layers[name].dot_general = partial(_dot_general, params[name + DOWN], params[name + UP])


def _dot_general(down: Array, up: Array, x: Array, kernel: Array, axes: Any, **_: Any) -> Array:
    """Flax's linear layers multiply x's last axes by the kernel's first."""
    (contracted, _kernels), _batches = axes
    down, up = down.astype(x.dtype), up.astype(x.dtype)
    merged = jax.lax.stop_gradient(kernel)
    return as_matrices(partial(_product, down=down, up=up), x, merged, len(contracted))


@jax.custom_vjp
def _product(x: Array, merged: Array, down: Array, up: Array) -> Array:
    return x @ merged


def _forward(*inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return inputs[0] @ inputs[1], inputs


def _backward(inputs: tuple[Array, ...], grad: Array) -> tuple[Array, ...]:
    """The whole kernel's gradient, a third of a step's products, is never formed."""
    x, merged, down, up = inputs
    return grad @ merged.T, jnp.zeros_like(merged), x.T @ (grad @ up.T), (x @ down).T @ grad


_product.defvjp(_forward, _backward)
