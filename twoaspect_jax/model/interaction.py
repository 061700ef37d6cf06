"""From region vectors to each task's features: [frames, 1, D], or [frames, AUs, D]."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.labels import LabelSet
from twoaspect_jax.model.kernels import gelu
from twoaspect_jax.model.layers import attention, layer_norm, linear, linear_per_token
from twoaspect_jax.model.spec import ModelSpec

TaskFeatures = dict[str, Array]

BLOCK_DROPOUT = 0.1


def feature_counts(label_set: LabelSet) -> dict[str, int]:
    """Each AU has a feature of its own; each other task has one."""
    return {task: len(label_set.action_units) if task == "au" else 1 for task in label_set.tasks}


def positions(count: int, width: int) -> np.ndarray:
    """Sines in the even columns, cosines in the odd."""
    columns = np.arange(width)
    angles = np.arange(count)[:, None] / 10000 ** (columns // 2 * 2 / width)
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


class EncoderBlock(nnx.Module):
    def __init__(self, spec: ModelSpec, *, rngs: nnx.Rngs):
        width = spec.region_width
        self.attention = attention(spec.heads, width, dropout=BLOCK_DROPOUT, rngs=rngs)
        self.norm1 = layer_norm(width, rngs=rngs)
        self.expand = linear(width, spec.feedforward, rngs=rngs)
        self.shrink = linear(spec.feedforward, width, rngs=rngs)
        self.norm2 = layer_norm(width, rngs=rngs)
        self.dropout = nnx.Dropout(BLOCK_DROPOUT, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.norm1(x + self.dropout(self.attention(x)))
        hidden = self.dropout(gelu(self.expand(x)))
        return self.norm2(x + self.dropout(self.shrink(hidden)))


class Perspectives(nnx.Module):
    """Transformer blocks with separate weights that all read the same sequence of regions."""

    def __init__(self, spec: ModelSpec, *, rngs: nnx.Rngs):
        count = 2 if spec.interaction == "double" else 1
        self.blocks = nnx.List([EncoderBlock(spec, rngs=rngs) for _ in range(count)])
        self.dropout = nnx.Dropout(spec.region_dropout, rngs=rngs)

    def __call__(self, regions: Array) -> Array:
        """[frames, U, D] to [frames, blocks, U, D]."""
        tokens = self.dropout(regions + positions(*regions.shape[1:]))
        return jnp.stack([block(tokens) for block in self.blocks], axis=1)


class TaskQuery(nnx.Module):
    def __init__(self, count: int, spec: ModelSpec, *, rngs: nnx.Rngs):
        width = spec.region_width
        self.queries = nnx.Param(rngs.params.normal((count, width)))
        all_heads = spec.query_width or spec.heads * width
        self.attention = attention(spec.heads, width, all_heads, rngs=rngs)
        self.norm = layer_norm(width, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        queries = jnp.broadcast_to(self.queries[...], (tokens.shape[0], *self.queries.shape))
        return self.norm(self.attention(queries, tokens))


class QueryFusion(nnx.Module):
    """The paper's fusion: each task's queries attend over the tokens of every perspective."""

    def __init__(self, spec: ModelSpec, *, rngs: nnx.Rngs):
        counts = feature_counts(spec.label_set).items()
        self.tasks = nnx.Dict({task: TaskQuery(n, spec, rngs=rngs) for task, n in counts})

    def __call__(self, regions: Array, perspectives: Array) -> TaskFeatures:
        frames, _, width = regions.shape
        tokens = perspectives.reshape(frames, -1, width)
        return {task: query(tokens) for task, query in self.tasks.items()}


class SMMFusion(nnx.Module):
    """SMM-EmotionNet's: an AU is a token, and the other tasks share a mean over regions."""

    def __init__(self, spec: ModelSpec, *, rngs: nnx.Rngs):
        self.project = linear_per_token(spec.regions, spec.region_width, use_bias=False, rngs=rngs)
        self.tasks = spec.label_set.tasks
        self.au_tokens = spec.au_tokens or tuple(range(len(spec.label_set.action_units)))

    def __call__(self, regions: Array, perspectives: Array) -> TaskFeatures:
        shared = self.project(regions).mean(axis=1, keepdims=True)
        features = dict.fromkeys(self.tasks, shared)
        if self.au_tokens:
            features["au"] = jnp.stack([perspectives[:, 0, u] for u in self.au_tokens], axis=1)
        return features
