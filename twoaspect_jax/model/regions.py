"""U attention maps over the feature map, and one D-number summary of each region."""

from functools import reduce
from itertools import product

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from twoaspect_jax.model import ops
from twoaspect_jax.model.layers import ConvUnit, Init, Linear, Mode, NormReLU, weight
from twoaspect_jax.model.precision import products_in


class RegionAttention(nnx.Module):
    def __init__(self, channels: int, regions: int, init: Init):
        self.gather = ConvUnit(channels, 4 * regions, (3, 3), init)
        self.narrow = ConvUnit(4 * regions, regions, (1, 1), init)
        self.score = Linear(regions, regions, init)

    def __call__(self, features: Array, mode: Mode) -> Array:
        """[frames, side, side, channels] to [frames, side, side, U], each in (0, 1)."""
        hidden = self.narrow(self.gather(features, mode), mode)
        return jax.nn.sigmoid(self.score(hidden).astype(jnp.float32))


class RegionEncoders(nnx.Module):
    """All U encoders at once. Encoder u reads F * (1 + A_u).

    A_u is one number a pixel, so it commutes with the mixing of channels: F is multiplied once by
    every encoder's nine taps, and the products are scaled, shifted and added. The U scaled copies
    of F never exist.
    """

    def __init__(self, channels: int, regions: int, width: int, init: Init):
        self.taps = weight(init, (channels, 3, 3, regions, width), 9 * channels)
        self.norm1 = NormReLU(regions * width)
        self.mix = weight(init, (regions, width, width), width)
        self.norm2 = NormReLU(regions * width)
        self.kernel = weight(init, (regions, width, width), width)
        self.bias = weight(init, (regions, width), width)

    def __call__(self, features: Array, attention: Array, mode: Mode) -> Array:
        """Gives float32 [frames, U, D]."""
        frames, rows, columns, channels = features.shape
        regions, width = self.bias.shape
        dtype = features.dtype

        products = ops.convolve(features, self.taps[...].reshape(1, 1, channels, -1))
        gain = jnp.repeat(1 + attention, width, axis=-1)  # [frames, rows, columns, U * D]
        taps = zip(product(range(3), range(3)), jnp.split(products, 9, axis=-1), strict=True)
        shifted = [
            ops.pad(tap * gain, (1, 1))[:, i : i + rows, j : j + columns] for (i, j), tap in taps
        ]
        x = self.norm1(reduce(jnp.add, shifted).astype(dtype), mode)

        x = jnp.einsum("pud,ude->pue", x.reshape(-1, regions, width), self.mix[...].astype(dtype))
        x = self.norm2(x.reshape(frames, rows * columns, -1), mode)
        pooled = x.mean(axis=1, dtype=jnp.float32).reshape(frames, regions, width)
        with products_in(jnp.float32):
            return jnp.einsum("nud,ude->nue", pooled, self.kernel[...]) + self.bias[...]
