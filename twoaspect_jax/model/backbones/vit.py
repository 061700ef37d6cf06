"""The Vision Transformer, whose patch tokens form the feature map. vit_entries.py has its kinds."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.model.kernels import gelu
from twoaspect_jax.model.layers import attention, layer_norm
from twoaspect_jax.model.precision import products_in

EPSILON = 1e-6


def bicubic_matrix(source: int, target: int) -> np.ndarray:
    """[target, source]: PyTorch's bicubic resize. Its kernel (a = -0.75) is not jax.image's."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    distance, a = np.abs(centres[:, None] - taps), -0.75
    near = np.polyval([a + 2, -a - 3, 0, 1], distance)
    far = a * np.polyval([1, -5, 8, -4], distance)
    matrix = np.zeros((target, source), np.float32)
    places = np.arange(target)[:, None], taps.clip(0, source - 1)
    np.add.at(matrix, places, np.where(distance <= 1, near, far))
    return matrix


class Block(nnx.Module):
    """With `gated`, the feed-forward layer is a SwiGLU."""

    def __init__(self, width: int, heads: int, layer_scale: bool, gated: bool, *, rngs: nnx.Rngs):
        hidden = 8 * math.ceil(width / 3) if gated else 4 * width
        self.norm1 = layer_norm(width, EPSILON, rngs=rngs)
        self.attention = attention(heads, width, rngs=rngs)
        self.scale1 = nnx.Param(jnp.ones(width)) if layer_scale else None
        self.norm2 = layer_norm(width, EPSILON, rngs=rngs)
        self.expand = nnx.Linear(width, 2 * hidden if gated else hidden, rngs=rngs)
        self.shrink = nnx.Linear(hidden, width, rngs=rngs)
        self.scale2 = nnx.Param(jnp.ones(width)) if layer_scale else None
        self.gated = gated

    def __call__(self, x: Array) -> Array:
        # A gradient keeps only the linear layers' outputs. Working out norms, attention and GELU
        # again takes less time than storing them, and less than half the memory.
        policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        return jax.checkpoint(lambda x: self._transform(x), policy=policy)(x)

    def _transform(self, x: Array) -> Array:
        x += _scaled(self.attention(self.norm1(x)), self.scale1)
        hidden = self.expand(self.norm2(x))
        if self.gated:
            gate, hidden = jnp.split(hidden, 2, axis=-1)
            hidden *= nnx.silu(gate)
        else:
            hidden = gelu(hidden)
        return x + _scaled(self.shrink(hidden), self.scale2)


def _scaled(x: Array, scale: nnx.Param | None) -> Array:
    return x if scale is None else scale[...].astype(x.dtype) * x


class ViT(nnx.Module):
    """Positions were learnt on a `grid` of patches a side, and are resized for any other.

    The map is the mean over the last `averaged` blocks' tokens, each through the final norm. Those
    before the last keep more of a face's small movements.
    """

    def __init__(
        self,
        *,
        width: int,
        depth: int,
        heads: int,
        patch: int,
        grid: int,
        layer_scale: bool = False,
        gated: bool = False,
        averaged: int = 1,
        rngs: nnx.Rngs,
    ):
        self.grid, self.averaged = grid, averaged
        self.embed = nnx.Conv(3, width, (patch, patch), strides=patch, rngs=rngs)
        self.class_token = nnx.Param(0.02 * rngs.params.normal((width,)))
        # The class token's position comes first.
        self.positions = nnx.Param(0.02 * rngs.params.normal((1 + grid * grid, width)))
        blocks = [Block(width, heads, layer_scale, gated, rngs=rngs) for _ in range(depth)]
        self.blocks = nnx.List(blocks)
        self.norm = layer_norm(width, EPSILON, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        patches = self.embed(x)
        frames, side, _, width = patches.shape
        resize, positions = bicubic_matrix(self.grid, side), self.positions[...]
        with products_in(jnp.float32):
            grid = positions[1:].reshape(self.grid, self.grid, width)
            grid = jnp.einsum("ih,jw,hwc->ijc", resize, resize, grid)
        tokens = (patches + grid).reshape(frames, side * side, width)
        first = jnp.broadcast_to(self.class_token[...] + positions[0], (frames, 1, width))
        tokens = jnp.concatenate([first, tokens], axis=1).astype(x.dtype)
        maps = []
        for block in self.blocks:
            tokens = block(tokens)
            maps.append(tokens[:, 1:])
        last = [self.norm(tokens) for tokens in maps[-self.averaged :]]
        return (reduce(jnp.add, last) / len(last)).reshape(patches.shape)
