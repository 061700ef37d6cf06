"""VGG16 up to its second dense layer, for the challenge's baseline."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twoaspect_jax.model import ops
from twoaspect_jax.model.layers import Init, Linear, Mode, constant, weight

STAGES = ((3, 64, 64), (64, 128, 128), (128, 256, 256, 256), (256, 512, 512, 512), (512,) * 4)
POOLED = 7  # the dense layers read a 7x7 map, whatever the image size
DROPOUT = 0.5


def adaptive_pool_matrix(size: int) -> np.ndarray:
    """[POOLED, size]: the bins of PyTorch's adaptive average pool."""
    matrix = np.zeros((POOLED, size), np.float32)
    for index, row in enumerate(matrix):
        first, end = index * size // POOLED, -(-(index + 1) * size // POOLED)
        row[first:end] = 1 / (end - first)
    return matrix


class Stage(nnx.Module):
    """3x3 convolutions, then a 2x2 max pool."""

    def __init__(self, widths: tuple[int, ...], init: Init):
        pairs = list(pairwise(widths))
        self.kernels = nnx.List([weight(init, (3, 3, a, b), 9 * a) for a, b in pairs])
        self.biases = nnx.List([constant(b, 0) for _, b in pairs])

    def __call__(self, x: Array, mode: Mode) -> Array:
        for kernel, bias in zip(self.kernels, self.biases, strict=True):
            x = jax.nn.relu(
                ops.convolve(x, kernel[...], padding=(1, 1)) + bias[...].astype(x.dtype)
            )
        return jnp.stack(ops.windows(x, (2, 2), 2)).max(axis=0)


class VGG16(nnx.Module):
    def __init__(self, init: Init):
        self.stages = nnx.List([Stage(widths, init) for widths in STAGES])
        self.fc1 = Linear(512 * POOLED * POOLED, 4096, init)
        self.fc2 = Linear(4096, 4096, init)

    def __call__(self, x: Array, mode: Mode) -> Array:
        """Gives a 1x1 map of 4096 channels."""
        x = mode.run(x, *self.stages)
        pool = jnp.asarray(adaptive_pool_matrix(x.shape[1]), x.dtype)
        x = jnp.einsum("nhwc,ih,jw->ncij", x, pool, pool).reshape(x.shape[0], 1, 1, -1)
        for dense in (self.fc1, self.fc2):
            x = mode.drop(jax.nn.relu(dense(x)), DROPOUT)
        return x
