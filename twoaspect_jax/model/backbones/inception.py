"""Inception V3 up to Mixed_6e. Attribute names are torchvision's, so its weights map by name."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array

from twoaspect_jax.model.backbones.registry import Backbone
from twoaspect_jax.model.kernels import max_pool
from twoaspect_jax.model.layers import ConvBlock, open_branches
from twoaspect_jax.model.spec import HALF

conv_block = partial(ConvBlock, epsilon=1e-3)


class InceptionA(nnx.Module):
    def __init__(self, in_features: int, pool_features: int, *, rngs: nnx.Rngs):
        conv = partial(conv_block, rngs=rngs)
        self.branch1x1 = conv(in_features, 64, (1, 1))
        self.branch5x5_1 = conv(in_features, 48, (1, 1))
        self.branch5x5_2 = conv(48, 64, (5, 5))
        self.branch3x3dbl_1 = conv(in_features, 64, (1, 1))
        self.branch3x3dbl_2 = conv(64, 96, (3, 3))
        self.branch3x3dbl_3 = conv(96, 96, (3, 3))
        self.branch_pool = conv(in_features, pool_features, (1, 1))

    def __call__(self, x: Array) -> Array:
        point, wide, deep, pooled = open_branches(
            x, self.branch1x1, self.branch5x5_1, self.branch3x3dbl_1, after_pool=self.branch_pool
        )
        wide = self.branch5x5_2(wide)
        deep = self.branch3x3dbl_3(self.branch3x3dbl_2(deep))
        return jnp.concatenate([point, wide, deep, pooled], axis=-1)


class InceptionB(nnx.Module):
    """Halves the map."""

    def __init__(self, in_features: int, *, rngs: nnx.Rngs):
        conv = partial(conv_block, rngs=rngs)
        self.branch3x3 = conv(in_features, 384, (3, 3), strides=2, padded=False)
        self.branch3x3dbl_1 = conv(in_features, 64, (1, 1))
        self.branch3x3dbl_2 = conv(64, 96, (3, 3))
        self.branch3x3dbl_3 = conv(96, 96, (3, 3), strides=2, padded=False)

    def __call__(self, x: Array) -> Array:
        deep = self.branch3x3dbl_3(self.branch3x3dbl_2(self.branch3x3dbl_1(x)))
        return jnp.concatenate([self.branch3x3(x), deep, max_pool(x)], axis=-1)


class InceptionC(nnx.Module):
    def __init__(self, width: int, *, rngs: nnx.Rngs):
        conv = partial(conv_block, rngs=rngs)
        self.branch1x1 = conv(768, 192, (1, 1))
        self.branch7x7_1 = conv(768, width, (1, 1))
        self.branch7x7_2 = conv(width, width, (1, 7))
        self.branch7x7_3 = conv(width, 192, (7, 1))
        self.branch7x7dbl_1 = conv(768, width, (1, 1))
        self.branch7x7dbl_2 = conv(width, width, (7, 1))
        self.branch7x7dbl_3 = conv(width, width, (1, 7))
        self.branch7x7dbl_4 = conv(width, width, (7, 1))
        self.branch7x7dbl_5 = conv(width, 192, (1, 7))
        self.branch_pool = conv(768, 192, (1, 1))

    def __call__(self, x: Array) -> Array:
        point, wide, deep, pooled = open_branches(
            x, self.branch1x1, self.branch7x7_1, self.branch7x7dbl_1, after_pool=self.branch_pool
        )
        wide = self.branch7x7_3(self.branch7x7_2(wide))
        deep = self.branch7x7dbl_3(self.branch7x7dbl_2(deep))
        deep = self.branch7x7dbl_5(self.branch7x7dbl_4(deep))
        return jnp.concatenate([point, wide, deep, pooled], axis=-1)


class Inception(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs):
        conv = partial(conv_block, rngs=rngs)
        self.Conv2d_1a_3x3 = conv(3, 32, (3, 3), strides=2, padded=False)
        self.Conv2d_2a_3x3 = conv(32, 32, (3, 3), padded=False)
        self.Conv2d_2b_3x3 = conv(32, 64, (3, 3))
        self.Conv2d_3b_1x1 = conv(64, 80, (1, 1))
        self.Conv2d_4a_3x3 = conv(80, 192, (3, 3), padded=False)
        self.Mixed_5b = InceptionA(192, 32, rngs=rngs)
        self.Mixed_5c = InceptionA(256, 64, rngs=rngs)
        self.Mixed_5d = InceptionA(288, 64, rngs=rngs)
        self.Mixed_6a = InceptionB(288, rngs=rngs)
        self.Mixed_6b = InceptionC(128, rngs=rngs)
        self.Mixed_6c = InceptionC(160, rngs=rngs)
        self.Mixed_6d = InceptionC(160, rngs=rngs)
        self.Mixed_6e = InceptionC(192, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.Conv2d_2a_3x3(self.Conv2d_1a_3x3(x))  # 224 px to 109
        x = self.Conv2d_3b_1x1(self.Conv2d_2b_3x3(x, pooled=True))  # 54
        x = self.Conv2d_4a_3x3(x, pooled=True)  # 25
        x = self.Mixed_5d(self.Mixed_5c(self.Mixed_5b(x)))
        x = self.Mixed_6a(x)  # 12
        return self.Mixed_6e(self.Mixed_6d(self.Mixed_6c(self.Mixed_6b(x))))


ENTRY = Backbone(
    Inception,
    channels=768,
    weights="hf://timm/inception_v3.tv_in1k@393d84cc85c467d8fbc0dc81a65c04e87a32572c",
    keys={r"^(AuxLogits|Mixed_7[abc]|fc)\.": None},
    mean=HALF,
    std=HALF,
    smallest_image=43,
)
