"""VGG16 up to its second dense layer, for the challenge's baseline."""

import math
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.model.backbones.registry import Backbone
from twoaspect_jax.model.kernels import max_pool

STAGES = ((3, 64, 64), (64, 128, 128), (128, 256, 256, 256), (256, 512, 512, 512), (512,) * 4)
POOLED = 7  # the dense layers read a 7x7 map, whatever the image size


def adaptive_pool_matrix(size: int) -> np.ndarray:
    """[POOLED, size]: the bins of PyTorch's adaptive average pool."""
    matrix = np.zeros((POOLED, size), np.float32)
    for index, row in enumerate(matrix):
        first, end = index * size // POOLED, math.ceil((index + 1) * size / POOLED)
        row[first:end] = 1 / (end - first)
    return matrix


class Stage(nnx.Module):
    def __init__(self, widths: tuple[int, ...], *, rngs: nnx.Rngs):
        self.convs = nnx.List([nnx.Conv(a, b, (3, 3), rngs=rngs) for a, b in pairwise(widths)])

    def __call__(self, x: Array) -> Array:
        for conv in self.convs:
            x = nnx.relu(conv(x))
        return max_pool(x, 2)


class VGG16(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs):
        self.stages = nnx.List([Stage(widths, rngs=rngs) for widths in STAGES])
        self.fc1 = nnx.Linear(512 * POOLED * POOLED, 4096, rngs=rngs)
        self.fc2 = nnx.Linear(4096, 4096, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        """Gives a 1x1 map of 4096 channels."""
        for stage in self.stages:
            x = stage(x)
        pool = jnp.asarray(adaptive_pool_matrix(x.shape[1]), x.dtype)
        x = jnp.einsum("nhwc,ih,jw->ncij", x, pool, pool).reshape(x.shape[0], 1, 1, -1)
        x = self.dropout(nnx.relu(self.fc1(x)))
        return self.dropout(nnx.relu(self.fc2(x)))


# Each stage's convolutions in PyTorch's `features`, which counts ReLUs and pools too.
FEATURES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
KEYS: dict[str, str | None] = {
    rf"^features\.{layer}\.": f"stages.{stage}.convs.{index}."
    for stage, layers in enumerate(FEATURES)
    for index, layer in enumerate(layers)
}
KEYS |= {  # torchvision's names, and timm's
    r"^(classifier\.0|pre_logits\.fc1)\.": "fc1.",
    r"^(classifier\.3|pre_logits\.fc2)\.": "fc2.",
    r"^(classifier\.6|head\.fc)\.": None,
}
ENTRY = Backbone(
    VGG16,
    channels=4096,
    weights="hf://timm/vgg16.tv_in1k@b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    keys=KEYS,
    smallest_image=32,
)
