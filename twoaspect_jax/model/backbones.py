"""A backbone turns [frames, size, size, 3] images into [frames, side, side, channels] maps."""

from collections.abc import Callable
from itertools import pairwise

from flax import nnx
from jax import Array

from twoaspect_jax.model import dinov2
from twoaspect_jax.model.inception import Inception
from twoaspect_jax.model.layers import ConvUnit, Init, Mode
from twoaspect_jax.model.spec import BACKBONES, ModelSpec
from twoaspect_jax.model.vgg import VGG16


class Tiny(nnx.Module):
    """Four strided convolutions, trained from scratch: for tests and quick experiments."""

    def __init__(self, init: Init):
        widths = pairwise((3, 16, 32, 48, BACKBONES["tiny"].channels))
        self.units = nnx.List([ConvUnit(a, b, (3, 3), init, stride=2) for a, b in widths])

    def __call__(self, x: Array, mode: Mode) -> Array:
        return mode.run(x, *self.units)


def build_backbone(spec: ModelSpec, init: Init) -> Callable[[Array, Mode], Array]:
    if spec.backbone.startswith("dinov2"):
        whole = BACKBONES[spec.backbone]
        width, depth = whole.channels, spec.backbone_blocks or whole.blocks
        return dinov2.DINOv2(width, depth, width == dinov2.GATED_WIDTH, init)
    return {"inception": Inception, "vgg16": VGG16, "tiny": Tiny}[spec.backbone](init)
