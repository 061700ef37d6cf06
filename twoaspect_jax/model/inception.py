"""Inception V3 up to Mixed_6e. Attribute names are torchvision's, so its weights map by name."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import jax.numpy as jnp
from flax import nnx
from jax import Array

from twoaspect_jax.model import ops
from twoaspect_jax.model.layers import ConvUnit, Init, Mode

Unit = partial(ConvUnit, epsilon=1e-3)
POINT, SQUARE, ROW, COLUMN = (1, 1), (3, 3), (1, 7), (7, 1)


def open_branches(x: Array, units: Sequence[ConvUnit], mode: Mode) -> list[Array]:
    """Runs the 1x1 convolutions that open a block as one. The last is the pooling branch.

    An average pool commutes with a 1x1 convolution, so it runs after it, on fewer channels.
    """
    merged = ops.convolve(x, jnp.concatenate([unit.kernel[...] for unit in units], axis=-1))
    *parts, pooled = jnp.split(merged, list(accumulate(u.kernel.shape[-1] for u in units[:-1])), -1)
    parts.append(ops.average_pool(pooled))
    return [unit.norm(part, mode) for unit, part in zip(units, parts, strict=True)]


class InceptionA(nnx.Module):
    def __init__(self, inputs: int, pooled: int, init: Init):
        self.branch1x1 = Unit(inputs, 64, POINT, init)
        self.branch5x5_1 = Unit(inputs, 48, POINT, init)
        self.branch5x5_2 = Unit(48, 64, (5, 5), init)
        self.branch3x3dbl_1 = Unit(inputs, 64, POINT, init)
        self.branch3x3dbl_2 = Unit(64, 96, SQUARE, init)
        self.branch3x3dbl_3 = Unit(96, 96, SQUARE, init)
        self.branch_pool = Unit(inputs, pooled, POINT, init)

    def __call__(self, x: Array, mode: Mode) -> Array:
        openers = self.branch1x1, self.branch5x5_1, self.branch3x3dbl_1, self.branch_pool
        point, wide, deep, pooled = open_branches(x, openers, mode)
        wide = self.branch5x5_2(wide, mode)
        deep = mode.chain(deep, self.branch3x3dbl_2, self.branch3x3dbl_3)
        return jnp.concatenate([point, wide, deep, pooled], axis=-1)


class InceptionB(nnx.Module):
    """Halves the map."""

    def __init__(self, inputs: int, init: Init):
        self.branch3x3 = Unit(inputs, 384, SQUARE, init, stride=2, padded=False)
        self.branch3x3dbl_1 = Unit(inputs, 64, POINT, init)
        self.branch3x3dbl_2 = Unit(64, 96, SQUARE, init)
        self.branch3x3dbl_3 = Unit(96, 96, SQUARE, init, stride=2, padded=False)

    def __call__(self, x: Array, mode: Mode) -> Array:
        deep = mode.chain(x, self.branch3x3dbl_1, self.branch3x3dbl_2, self.branch3x3dbl_3)
        return jnp.concatenate([self.branch3x3(x, mode), deep, ops.max_pool(x)], axis=-1)


class InceptionC(nnx.Module):
    def __init__(self, inner: int, init: Init):
        self.branch1x1 = Unit(768, 192, POINT, init)
        self.branch7x7_1 = Unit(768, inner, POINT, init)
        self.branch7x7_2 = Unit(inner, inner, ROW, init)
        self.branch7x7_3 = Unit(inner, 192, COLUMN, init)
        self.branch7x7dbl_1 = Unit(768, inner, POINT, init)
        self.branch7x7dbl_2 = Unit(inner, inner, COLUMN, init)
        self.branch7x7dbl_3 = Unit(inner, inner, ROW, init)
        self.branch7x7dbl_4 = Unit(inner, inner, COLUMN, init)
        self.branch7x7dbl_5 = Unit(inner, 192, ROW, init)
        self.branch_pool = Unit(768, 192, POINT, init)

    def __call__(self, x: Array, mode: Mode) -> Array:
        openers = self.branch1x1, self.branch7x7_1, self.branch7x7dbl_1, self.branch_pool
        point, wide, deep, pooled = open_branches(x, openers, mode)
        wide = mode.chain(wide, self.branch7x7_2, self.branch7x7_3)
        deep = mode.chain(deep, self.branch7x7dbl_2, self.branch7x7dbl_3)
        deep = mode.chain(deep, self.branch7x7dbl_4, self.branch7x7dbl_5)
        return jnp.concatenate([point, wide, deep, pooled], axis=-1)


class Inception(nnx.Module):
    def __init__(self, init: Init):
        self.Conv2d_1a_3x3 = Unit(3, 32, SQUARE, init, stride=2, padded=False)
        self.Conv2d_2a_3x3 = Unit(32, 32, SQUARE, init, padded=False)
        self.Conv2d_2b_3x3 = Unit(32, 64, SQUARE, init)
        self.Conv2d_3b_1x1 = Unit(64, 80, POINT, init)
        self.Conv2d_4a_3x3 = Unit(80, 192, SQUARE, init, padded=False)
        self.Mixed_5b = InceptionA(192, 32, init)
        self.Mixed_5c = InceptionA(256, 64, init)
        self.Mixed_5d = InceptionA(288, 64, init)
        self.Mixed_6a = InceptionB(288, init)
        self.Mixed_6b = InceptionC(128, init)
        self.Mixed_6c = InceptionC(160, init)
        self.Mixed_6d = InceptionC(160, init)
        self.Mixed_6e = InceptionC(192, init)

    def __call__(self, x: Array, mode: Mode) -> Array:
        x = mode.run(x, self.Conv2d_1a_3x3, self.Conv2d_2a_3x3, self.Conv2d_2b_3x3)  # 224 px to 109
        x = mode.run(ops.max_pool(x), self.Conv2d_3b_1x1, self.Conv2d_4a_3x3)  # 52
        x = mode.run(ops.max_pool(x), self.Mixed_5b, self.Mixed_5c, self.Mixed_5d)  # 25
        x = mode.run(x, self.Mixed_6a)  # 12
        return mode.run(x, self.Mixed_6b, self.Mixed_6c, self.Mixed_6d, self.Mixed_6e)
