"""DINOv2 (Oquab et al., arXiv 2304.07193), whose patch tokens form the feature map."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.model.backbones.registry import Backbone
from twoaspect_jax.model.kernels import gelu
from twoaspect_jax.model.layers import attention, layer_norm
from twoaspect_jax.model.precision import products_in

PATCH = 14
HEAD_WIDTH = 64
GRID = 37  # positions were learned at 518 px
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

    def __init__(self, width: int, gated: bool, *, rngs: nnx.Rngs):
        hidden = 8 * math.ceil(width / 3) if gated else 4 * width
        self.norm1 = layer_norm(width, EPSILON, rngs=rngs)
        self.attention = attention(width // HEAD_WIDTH, width, rngs=rngs)
        self.scale1 = nnx.Param(jnp.ones(width))
        self.norm2 = layer_norm(width, EPSILON, rngs=rngs)
        self.expand = nnx.Linear(width, 2 * hidden if gated else hidden, rngs=rngs)
        self.shrink = nnx.Linear(hidden, width, rngs=rngs)
        self.scale2 = nnx.Param(jnp.ones(width))
        self.gated = gated

    def __call__(self, x: Array) -> Array:
        # A gradient keeps only the linear layers' outputs. Working out norms, attention and GELU
        # again takes less time than storing them, and less than half the memory.
        policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        return jax.checkpoint(lambda x: self._transform(x), policy=policy)(x)

    def _transform(self, x: Array) -> Array:
        x += self.scale1[...].astype(x.dtype) * self.attention(self.norm1(x))
        hidden = self.expand(self.norm2(x))
        if self.gated:
            gate, hidden = jnp.split(hidden, 2, axis=-1)
            hidden *= nnx.silu(gate)
        else:
            hidden = gelu(hidden)
        return x + self.scale2[...].astype(x.dtype) * self.shrink(hidden)


class DINOv2(nnx.Module):
    def __init__(self, width: int, depth: int, gated: bool = False, *, rngs: nnx.Rngs):
        self.embed = nnx.Conv(3, width, (PATCH, PATCH), strides=PATCH, rngs=rngs)
        self.class_token = nnx.Param(0.02 * rngs.params.normal((width,)))
        # The class token's position comes first.
        self.positions = nnx.Param(0.02 * rngs.params.normal((1 + GRID * GRID, width)))
        self.blocks = nnx.List([Block(width, gated, rngs=rngs) for _ in range(depth)])
        self.norm = layer_norm(width, EPSILON, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        patches = self.embed(x)
        frames, side, _, width = patches.shape
        resize, positions = bicubic_matrix(GRID, side), self.positions[...]
        with products_in(jnp.float32):
            grid = positions[1:].reshape(GRID, GRID, width)
            grid = jnp.einsum("ih,jw,hwc->ijc", resize, resize, grid)
        tokens = (patches + grid).reshape(frames, side * side, width)
        first = jnp.broadcast_to(self.class_token[...] + positions[0], (frames, 1, width))
        tokens = jnp.concatenate([first, tokens], axis=1).astype(x.dtype)
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens[:, 1:]).reshape(patches.shape)


KEYS = {  # from transformers' names
    r"^embeddings\.mask_token$|\.key\.bias$": None,
    r"^embeddings\.patch_embeddings\.projection": "embed",
    r"^embeddings\.cls_token": "class_token",
    r"^embeddings\.position_embeddings": "positions",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attention",
    r"attention\.output\.dense": "attention.out",
    r"mlp\.(fc1|weights_in)": "expand",
    r"mlp\.(fc2|weights_out)": "shrink",
    r"layer_scale(\d)\.lambda1": r"scale\1",
    r"^layernorm": "norm",
}


def _entry(name: str, width: int, depth: int, gated: bool = False) -> Backbone:
    return Backbone(
        partial(DINOv2, width, gated=gated),
        channels=width,
        weights=f"hf://facebook/dinov2-{name}",
        keys=KEYS,
        patch_size=PATCH,
        depth=depth,
    )


SMALL = _entry("small@ed25f3a31f01632728cabb09d1542f84ab7b0056", 384, 12)
BASE = _entry("base@f9e44c814b77203eaa57a6bdbbd535f21ede1415", 768, 12)
LARGE = _entry("large@47b73eefe95e8d44ec3623f8890bd894b6ea2d6c", 1024, 24)
GIANT = _entry("giant", 1536, 40, gated=True)
