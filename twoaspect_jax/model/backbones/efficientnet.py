"""EfficientNet-B0 (Tan and Le, arXiv 1905.11946) up to its classifier, under timm's names."""

from functools import partial

from flax import nnx
from jax import Array

from twoaspect_jax.model.backbones.registry import Backbone, Keys
from twoaspect_jax.model.layers import batch_norm

STEM, CHANNELS = 32, 1280
STAGES = (  # blocks, features, kernel size, the first block's stride, and expansion
    (1, 16, 3, 1, 1),
    (2, 24, 3, 2, 6),
    (2, 40, 5, 2, 6),
    (3, 80, 3, 2, 6),
    (3, 112, 5, 1, 6),
    (4, 192, 5, 2, 6),
    (1, 320, 3, 1, 6),
)


class Layers:
    """TensorFlow's weights need its padding, which is uneven at stride 2, and its epsilon."""

    def __init__(self, tensorflow: bool, rngs: nnx.Rngs):
        self.tensorflow, self.rngs = tensorflow, rngs

    def conv(
        self, inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1
    ) -> nnx.Conv:
        return nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding="SAME" if self.tensorflow else size // 2,
            feature_group_count=groups,
            use_bias=False,
            rngs=self.rngs,
        )

    def norm(self, features: int) -> nnx.BatchNorm:
        return batch_norm(features, 1e-3 if self.tensorflow else 1e-5, rngs=self.rngs)


class SqueezeExcite(nnx.Module):
    def __init__(self, features: int, squeezed: int, *, rngs: nnx.Rngs):
        self.conv_reduce = nnx.Linear(features, squeezed, rngs=rngs)
        self.conv_expand = nnx.Linear(squeezed, features, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        squeezed = nnx.silu(self.conv_reduce(x.mean(axis=(1, 2), keepdims=True)))
        return x * nnx.sigmoid(self.conv_expand(squeezed))


class InvertedResidual(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, expansion: int, layers: Layers
    ):
        hidden = inputs * expansion
        self.expands, self.residual = expansion > 1, stride == 1 and inputs == outputs
        if self.expands:
            self.conv_pw, self.bn1 = layers.conv(inputs, hidden), layers.norm(hidden)
        self.conv_dw = layers.conv(hidden, hidden, size, stride, groups=hidden)
        self.bn2 = layers.norm(hidden)
        self.se = SqueezeExcite(hidden, inputs // 4, rngs=layers.rngs)
        self.conv_pwl, self.bn3 = layers.conv(hidden, outputs), layers.norm(outputs)

    def __call__(self, x: Array) -> Array:
        y = nnx.silu(self.bn1(self.conv_pw(x))) if self.expands else x
        y = self.se(nnx.silu(self.bn2(self.conv_dw(y))))
        y = self.bn3(self.conv_pwl(y))
        return x + y if self.residual else y


class EfficientNet(nnx.Module):
    def __init__(self, tensorflow: bool, *, rngs: nnx.Rngs):
        layers, inputs = Layers(tensorflow, rngs), STEM
        self.conv_stem, self.bn1 = layers.conv(3, STEM, 3, stride=2), layers.norm(STEM)
        self.blocks: nnx.List = nnx.List()
        for count, outputs, size, stride, expansion in STAGES:
            stage = [InvertedResidual(inputs, outputs, size, stride, expansion, layers)]
            for _ in range(count - 1):
                stage.append(InvertedResidual(outputs, outputs, size, 1, expansion, layers))
            self.blocks.append(nnx.List(stage))
            inputs = outputs
        self.conv_head, self.bn2 = layers.conv(inputs, CHANNELS), layers.norm(CHANNELS)

    def __call__(self, x: Array) -> Array:
        """224 px to a 7x7 map."""
        x = nnx.silu(self.bn1(self.conv_stem(x)))
        for stage in self.blocks:
            for block in stage:
                x = block(x)
        return nnx.silu(self.bn2(self.conv_head(x)))


KEYS: Keys = {
    r"^classifier\.": None,
    # The first block does not expand, and timm counts its layers from there.
    r"^blocks\.0\.0\.bn2": "blocks.0.0.bn3",
    r"^blocks\.0\.0\.bn1": "blocks.0.0.bn2",
    r"^blocks\.0\.0\.conv_pw\.": "blocks.0.0.conv_pwl.",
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
