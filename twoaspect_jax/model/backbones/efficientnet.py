"""EfficientNet-B0 (Tan and Le, arXiv 1905.11946) up to its classifier."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flax import nnx
from jax import Array

from twoaspect_jax.model.backbones.registry import Backbone, Keys
from twoaspect_jax.model.layers import ConvBlock

STEM, CHANNELS = 32, 1280
TENSORFLOW_EPSILON = 1e-3
STAGES = (  # blocks, features, kernel size, the first block's stride, and expansion
    (1, 16, 3, 1, 1),
    (2, 24, 3, 2, 6),
    (2, 40, 5, 2, 6),
    (3, 80, 3, 2, 6),
    (3, 112, 5, 1, 6),
    (4, 192, 5, 2, 6),
    (1, 320, 3, 1, 6),
)


class SqueezeExcite(nnx.Module):
    def __init__(self, features: int, squeezed: int, *, rngs: nnx.Rngs):
        self.reduce = nnx.Linear(features, squeezed, rngs=rngs)
        self.expand = nnx.Linear(squeezed, features, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        squeezed = nnx.silu(self.reduce(x.mean(axis=(1, 2), keepdims=True)))
        return x * nnx.sigmoid(self.expand(squeezed))


class InvertedResidual(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int,
        expansion: int,
        *,
        conv: Callable[..., ConvBlock],
        rngs: nnx.Rngs,
    ):
        hidden = inputs * expansion
        self.widen = conv(inputs, hidden, (1, 1)) if expansion > 1 else None
        self.depthwise = conv(hidden, hidden, (size, size), strides=stride, groups=hidden)
        self.se = SqueezeExcite(hidden, inputs // 4, rngs=rngs)
        self.narrow = conv(hidden, outputs, (1, 1), activation=nnx.identity)

    def __call__(self, x: Array) -> Array:
        y = self.narrow(self.se(self.depthwise(self.widen(x) if self.widen else x)))
        return x + y if x.shape == y.shape else y


class EfficientNet(nnx.Module):
    """TensorFlow's weights need its padding, which is uneven at stride 2, and its epsilon."""

    def __init__(self, tensorflow: bool, *, rngs: nnx.Rngs):
        form: dict[str, Any] = (
            {"padded": "SAME", "epsilon": TENSORFLOW_EPSILON} if tensorflow else {}
        )
        conv: Callable[..., ConvBlock] = partial(ConvBlock, activation=nnx.silu, **form, rngs=rngs)
        block, inputs = partial(InvertedResidual, conv=conv, rngs=rngs), STEM
        self.stem = conv(3, STEM, (3, 3), strides=2)
        self.stages: nnx.List = nnx.List()
        for count, outputs, size, stride, expansion in STAGES:
            first = block(inputs, outputs, size, stride, expansion)
            others = [block(outputs, outputs, size, 1, expansion) for _ in range(count - 1)]
            self.stages.append(nnx.List([first, *others]))
            inputs = outputs
        self.last = conv(inputs, CHANNELS, (1, 1))

    def __call__(self, x: Array) -> Array:
        """224 px to a 7x7 map."""
        x = self.stem(x)
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return self.last(x)


KEYS: Keys = {  # from timm's names
    r"^classifier\.": None,
    r"^conv_stem": "stem.conv",
    r"^bn1": "stem.bn",
    r"^conv_head": "last.conv",
    r"^bn2": "last.bn",
    r"^blocks": "stages",
    # The first block does not widen, and counts its layers from there.
    r"(?<=\.0\.0\.)bn2": "bn3",
    r"(?<=\.0\.0\.)bn1": "bn2",
    r"(?<=\.0\.0\.)conv_pw": "conv_pwl",
    r"conv_pwl": "narrow.conv",
    r"conv_pw": "widen.conv",
    r"conv_dw": "depthwise.conv",
    r"bn1": "widen.bn",
    r"bn2": "depthwise.bn",
    r"bn3": "narrow.bn",
    r"se\.conv_": "se.",
}
ENTRY = Backbone(
    partial(EfficientNet, tensorflow=False),
    CHANNELS,
    weights="hf://timm/efficientnet_b0.ra_in1k@1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    keys=KEYS,
)
TENSORFLOW_ENTRY = Backbone(
    partial(EfficientNet, tensorflow=True),
    CHANNELS,
    weights="hf://timm/tf_efficientnet_b0.ns_jft_in1k@625afb926af7ee851c12bdfef4520d7b2ba679d5",
    keys=KEYS,
)
