"""DINOv2 (Oquab et al., arXiv 2304.07193), whose patch tokens form the feature map."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.model.layers import Attention, Init, LayerNorm, Linear, Mode, constant, gelu
from twoaspect_jax.model.precision import products_in
from twoaspect_jax.model.spec import DINOV2_PATCH as PATCH

GATED_WIDTH = 1536  # the giant model's feed-forward layer is a SwiGLU
HEAD_WIDTH = 64
GRID = 37  # positions were learned at 518 px
EPSILON = 1e-6


def bicubic_matrix(source: int, target: int) -> np.ndarray:
    """[target, source]: PyTorch's bicubic resize. Its kernel (a = -0.75) is not jax.image's."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d, a = np.abs(centres[:, None] - taps), -0.75
    weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((target, source), np.float32)
    np.add.at(matrix, (np.arange(target)[:, None], taps.clip(0, source - 1)), weights)
    return matrix


class Block(nnx.Module):
    def __init__(self, width: int, gated: bool, init: Init):
        hidden = -(-(8 * width // 3) // 8) * 8 if gated else 4 * width
        self.norm1, self.norm2 = LayerNorm(width, EPSILON), LayerNorm(width, EPSILON)
        self.attention = Attention(width, width, width // HEAD_WIDTH, init)
        self.expand = Linear(width, 2 * hidden if gated else hidden, init)
        self.shrink = Linear(hidden, width, init)
        self.scale1, self.scale2 = constant(width, 1), constant(width, 1)
        self.gated = gated

    def __call__(self, x: Array, mode: Mode) -> Array:
        # A gradient keeps only the linear layers' outputs. Working out norms, attention and GELU
        # again takes less time than storing them, and less than half the memory.
        policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        return jax.checkpoint(lambda x: self._transform(x), policy=policy)(x)

    def _transform(self, x: Array) -> Array:
        normed = self.norm1(x)
        x += self.scale1[...].astype(x.dtype) * self.attention(normed, normed)
        hidden = self.expand(self.norm2(x))
        if self.gated:
            gate, hidden = jnp.split(hidden, 2, axis=-1)
            hidden *= jax.nn.silu(gate)
        else:
            hidden = gelu(hidden)
        return x + self.scale2[...].astype(x.dtype) * self.shrink(hidden)


class DINOv2(nnx.Module):
    def __init__(self, width: int, depth: int, gated: bool, init: Init):
        self.embed = Linear(3 * PATCH * PATCH, width, init)
        self.class_token = nnx.Param(init((width,), 0.02))
        self.positions = nnx.Param(init((1 + GRID * GRID, width), 0.02))  # the class token's first
        self.blocks = nnx.List([Block(width, gated, init) for _ in range(depth)])
        self.norm = LayerNorm(width, EPSILON)

    def __call__(self, x: Array, mode: Mode) -> Array:
        frames, side = x.shape[0], x.shape[1] // PATCH
        patches = x.reshape(frames, side, PATCH, side, PATCH * 3).swapaxes(2, 3)
        resize, positions = bicubic_matrix(GRID, side), self.positions[...]
        grid = positions[1:].reshape(GRID, GRID, -1)
        with products_in(jnp.float32):
            grid = jnp.einsum("ih,jw,hwc->ijc", resize, resize, grid)
        tokens = self.embed(patches.reshape(frames, side, side, -1)) + grid
        tokens = tokens.reshape(frames, side * side, -1)
        first = jnp.broadcast_to(self.class_token[...] + positions[0], (frames, 1, grid.shape[-1]))
        tokens = jnp.concatenate([first, tokens], axis=1).astype(x.dtype)
        tokens = mode.run(tokens, *self.blocks)
        return self.norm(tokens[:, 1:]).reshape(frames, side, side, -1)
