"""From region vectors to one feature for each task: [frames, 12 or 1, D]."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.labels import AUS
from twoaspect_jax.model.layers import Attention, Init, LayerNorm, Linear, Mode, gelu, weight
from twoaspect_jax.model.spec import ModelSpec

TaskFeatures = dict[str, Array]

QUERIES = {"va": 1, "expression": 1, "au": len(AUS)}
POSITION_DROPOUT, BLOCK_DROPOUT = 0.3, 0.1


def positions(count: int, width: int) -> np.ndarray:
    """Sines in the even columns, cosines in the odd."""
    columns = np.arange(width)
    angles = np.arange(count)[:, None] / 10000 ** (columns // 2 * 2 / width)
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


class EncoderBlock(nnx.Module):
    def __init__(self, spec: ModelSpec, init: Init):
        width = spec.region_width
        self.attention = Attention(width, width, spec.heads, init, BLOCK_DROPOUT)
        self.expand = Linear(width, spec.feedforward, init)
        self.shrink = Linear(spec.feedforward, width, init)
        self.norm1, self.norm2 = LayerNorm(width), LayerNorm(width)

    def __call__(self, x: Array, mode: Mode) -> Array:
        x = self.norm1(x + mode.drop(self.attention(x, x, mode), BLOCK_DROPOUT))
        hidden = mode.drop(gelu(self.expand(x)), BLOCK_DROPOUT)
        return self.norm2(x + mode.drop(self.shrink(hidden), BLOCK_DROPOUT))


class Perspectives(nnx.Module):
    """Transformer blocks with separate weights that all read the same sequence of regions."""

    def __init__(self, spec: ModelSpec, init: Init):
        count = 2 if spec.interaction == "double" else 1
        self.blocks = nnx.List([EncoderBlock(spec, init) for _ in range(count)])

    def __call__(self, regions: Array, mode: Mode) -> Array:
        """[frames, U, D] to [frames, blocks, U, D]."""
        tokens = mode.drop(regions + positions(*regions.shape[1:]), POSITION_DROPOUT)
        return jnp.stack([block(tokens, mode) for block in self.blocks], axis=1)


class TaskQuery(nnx.Module):
    def __init__(self, count: int, spec: ModelSpec, init: Init):
        width = spec.region_width
        self.queries = nnx.Param(init((count, width), math.sqrt(3)))  # unit variance
        self.attention = Attention(width, spec.heads * width, spec.heads, init)
        self.norm = LayerNorm(width)

    def __call__(self, tokens: Array) -> Array:
        return self.norm(self.attention(self.queries[...][None], tokens))


class QueryFusion(nnx.Module):
    """The paper's fusion: each task's queries attend over the tokens of every perspective."""

    def __init__(self, spec: ModelSpec, init: Init):
        self.tasks = nnx.Dict({task: TaskQuery(n, spec, init) for task, n in QUERIES.items()})

    def __call__(self, regions: Array, perspectives: Array) -> TaskFeatures:
        tokens = perspectives.reshape(regions.shape[0], -1, regions.shape[-1])
        return {task: self.tasks[task](tokens) for task in QUERIES}


class SMMFusion(nnx.Module):
    """SMM-EmotionNet's: an AU is a token, and the other tasks share a mean over regions."""

    def __init__(self, spec: ModelSpec, init: Init):
        width = spec.region_width
        self.kernel = weight(init, (spec.regions, width, width), width)

    def __call__(self, regions: Array, perspectives: Array) -> TaskFeatures:
        shared = jnp.einsum("nud,ude->nue", regions, self.kernel[...]).mean(axis=1, keepdims=True)
        return {"va": shared, "expression": shared, "au": perspectives[:, 0, : len(AUS)]}
