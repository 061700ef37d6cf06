"""U attention maps over the feature map, and one D-number summary of each region.

The paper has RegionAttention and RegionEncoders. AttentionPooling does the work of both.
"""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.model.kernels import batch_norm_activate, convolve_scaled
from twoaspect_jax.model.layers import (
    ConvBlock,
    batch_norm,
    layer_norm,
    linear,
    linear_per_token,
    pytorch_init,
)
from twoaspect_jax.model.precision import products_in


class RegionAttention(nnx.Module):
    def __init__(self, channels: int, regions: int, *, rngs: nnx.Rngs):
        self.gather = ConvBlock(channels, 4 * regions, (3, 3), rngs=rngs)
        self.narrow = ConvBlock(4 * regions, regions, (1, 1), rngs=rngs)
        self.score = linear(regions, regions, rngs=rngs)

    def __call__(self, feature_map: Array) -> Array:
        """[frames, rows, columns, channels] to [frames, rows, columns, U], each in (0, 1)."""
        scores = self.score(self.narrow(self.gather(feature_map)))
        return nnx.sigmoid(scores.astype(jnp.float32))


class RegionEncoders(nnx.Module):
    """All U encoders at once: a 3x3 and a 1x1 convolution, a mean, and a linear layer.

    Encoder u reads F * (1 + A_u), for the feature map F and the attention maps A.
    """

    def __init__(self, channels: int, regions: int, width: int, *, rngs: nnx.Rngs):
        shape = channels, 3, 3, regions, width
        self.taps = nnx.Param(pytorch_init(9 * channels)(rngs.params(), shape))
        self.norm1 = batch_norm(regions * width, rngs=rngs)
        self.mix = linear_per_token(regions, width, use_bias=False, rngs=rngs)
        self.norm2 = batch_norm(regions * width, rngs=rngs)
        self.fc = linear_per_token(regions, width, use_bias=True, dtype=jnp.float32, rngs=rngs)

    def __call__(self, feature_map: Array, attention: Array) -> Array:
        """Gives float32 [frames, U, D]."""
        frames, (regions, width) = feature_map.shape[0], self.taps.shape[-2:]
        x = convolve_scaled(feature_map, 1 + attention, self.taps[...])
        x = batch_norm_activate(self.norm1, x)
        x = self.mix(x.reshape(-1, regions, width))
        x = batch_norm_activate(self.norm2, x.reshape(frames, -1, regions * width))
        pooled = x.mean(axis=1, dtype=jnp.float32)
        with products_in(jnp.float32):
            return self.fc(pooled.reshape(frames, regions, width))


class AttentionPooling(nnx.Module):
    """A region is a weighted mean of the map's tokens, through a matrix of its own.

    Its weights follow both what a token holds and how near it lies to the region's centre. The
    centres start on a grid, so that the regions differ, and see small actions, from the first step.
    """

    def __init__(self, channels: int, regions: int, width: int, *, rngs: nnx.Rngs):
        self.norm = batch_norm(channels, rngs=rngs)
        self.project = linear(channels, width, rngs=rngs)
        self.token_norm = layer_norm(width, rngs=rngs)
        self.score = linear(width, regions, rngs=rngs)
        side = math.ceil(math.sqrt(regions))
        spread = np.linspace(0, side * side - 1, regions).round().astype(int)
        self.centres = nnx.Param(jnp.asarray(_cell_centres(side, side)[spread]))
        self.log_sharpness = nnx.Param(jnp.full(regions, math.log(regions), jnp.float32))
        self.fc = linear_per_token(regions, width, use_bias=True, dtype=jnp.float32, rngs=rngs)

    def __call__(self, feature_map: Array) -> tuple[Array, Array]:
        """Gives the maps, [frames, rows, columns, U] that each sum to 1, and [frames, U, D]."""
        frames, rows, columns, channels = feature_map.shape
        tokens = feature_map.reshape(frames, rows * columns, channels)
        tokens = self.project(batch_norm_activate(self.norm, tokens, nnx.identity))
        tokens = self.token_norm(tokens)  # or they grow, until every softmax after them saturates
        offsets = _cell_centres(rows, columns)[:, None] - self.centres[...]
        nearness = -(offsets**2).sum(axis=-1) * jnp.exp(self.log_sharpness[...])
        attention = nnx.softmax(self.score(tokens).astype(jnp.float32) + nearness, axis=1)
        with products_in(jnp.float32):
            regions = self.fc(attention.swapaxes(1, 2) @ tokens.astype(jnp.float32))
        return attention.reshape(frames, rows, columns, attention.shape[-1]), regions


def _cell_centres(rows: int, columns: int) -> np.ndarray:
    """[rows * columns, 2], in a face that runs from 0 to 1 each way."""
    cells = np.indices((rows, columns)).reshape(2, -1).T
    return ((cells + 0.5) / (rows, columns)).astype(np.float32)
