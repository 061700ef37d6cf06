"""ResNet-18 as a backbone. Its attributes have timm's names, so timm's weights map by name."""

from functools import partial

from flax import nnx

import twoaspect_jax
from twoaspect_jax.config import default_config

conv = partial(nnx.Conv, use_bias=False)
batch_norm = partial(nnx.BatchNorm, momentum=0.9)  # PyTorch's; Flax's default is 0.99


class BasicBlock(nnx.Module):
    def __init__(self, inputs, width, stride, *, rngs):
        self.conv1 = conv(inputs, width, (3, 3), stride, padding=1, rngs=rngs)
        self.bn1 = batch_norm(width, rngs=rngs)
        self.conv2 = conv(width, width, (3, 3), padding=1, rngs=rngs)
        self.bn2 = batch_norm(width, rngs=rngs)
        self.downsample = nnx.Sequential()  # with no layers, it gives its input
        if stride > 1:
            project = conv(inputs, width, (1, 1), stride, rngs=rngs)
            self.downsample = nnx.Sequential(project, batch_norm(width, rngs=rngs))

    def __call__(self, x):
        y = nnx.relu(self.bn1(self.conv1(x)))
        return nnx.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nnx.Module):
    def __init__(self, *, rngs):
        self.conv1 = conv(3, 64, (7, 7), 2, padding=3, rngs=rngs)
        self.bn1 = batch_norm(64, rngs=rngs)
        stages = [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
        block = partial(BasicBlock, rngs=rngs)
        self.stages = nnx.List([nnx.List([block(a, b, s), block(b, b, 1)]) for a, b, s in stages])

    def __call__(self, x):
        x = nnx.relu(self.bn1(self.conv1(x)))
        x = nnx.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for first, second in self.stages:
            x = second(first(x))
        return x


KEYS = {f"^layer{n + 1}": f"stages.{n}" for n in range(4)}
KEYS |= {"downsample": "downsample.layers", r"^fc\.": None}
RESNET18 = twoaspect_jax.Backbone(ResNet18, 512, weights="hf://timm/resnet18.a1_in1k", keys=KEYS)
twoaspect_jax.register_backbone("resnet18", RESNET18)


def get_config():
    config = default_config()
    config.model.backbone = "resnet18"
    return config
