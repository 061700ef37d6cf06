"""Gives statistics back to batch norms that a published file had folded into its kernels.

Training normalises by each batch's own. Without this, its first step would undo the pretraining.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.model.assembly import BACKBONE, Weights, assemble, path_name
from twoaspect_jax.model.layers import ConvBlock
from twoaspect_jax.model.preprocessing import preprocess, to_unit_range
from twoaspect_jax.model.spec import ModelSpec


def is_folded(weights: Weights) -> bool:
    return any(name.endswith("/bn/var") and not array.any() for name, array in weights.items())


def unfold(spec: ModelSpec, weights: Weights, faces: np.ndarray) -> Weights:
    """The same function, with the statistics of these faces."""

    def measure(weights: Weights, faces: Array) -> Weights:
        model, changed = assemble(spec, weights), dict[str, Array]()

        def watched(name: str, conv: Callable[[Array], Array], bn: Any) -> Callable[..., Array]:
            def call(x: Array) -> Array:
                y = conv(x)
                mean, variance = y.mean(axis=(0, 1, 2)), y.var(axis=(0, 1, 2))
                gain = bn.scale[...] / jnp.sqrt(bn.var[...] + bn.epsilon)
                changed[f"{name}/scale"] = gain * jnp.sqrt(variance + bn.epsilon)
                changed[f"{name}/bias"] = bn.bias[...] + gain * (mean - bn.mean[...])
                changed[f"{name}/mean"], changed[f"{name}/var"] = mean, variance
                return y

            return call

        block: Any
        for path, block in list(nnx.iter_modules(model.backbone)):
            if isinstance(block, ConvBlock):
                name = f"{BACKBONE}{path_name(path)}/bn"
                vars(block)["conv"] = watched(name, block.conv, block.bn)
        model.feature_map(preprocess(to_unit_range(faces), spec))
        return changed

    return weights | jax.device_get(jax.jit(measure)(weights, faces))
