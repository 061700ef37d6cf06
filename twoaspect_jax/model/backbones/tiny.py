"""Four strided convolutions, trained from scratch: for tests and quick experiments."""

from itertools import pairwise

from flax import nnx

from twoaspect_jax.model.backbones.registry import Backbone
from twoaspect_jax.model.layers import ConvBlock
from twoaspect_jax.model.spec import HALF

WIDTHS = (3, 16, 32, 48, 48)


def tiny(*, rngs: nnx.Rngs) -> nnx.Sequential:
    blocks = [ConvBlock(a, b, (3, 3), strides=2, rngs=rngs) for a, b in pairwise(WIDTHS)]
    return nnx.Sequential(*blocks)


ENTRY = Backbone(tiny, channels=WIDTHS[-1], mean=HALF, std=HALF, smallest_image=16)
