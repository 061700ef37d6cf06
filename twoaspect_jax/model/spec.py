"""Everything that decides a model's shape. It is saved beside the weights."""

import math
from dataclasses import dataclass, fields
from typing import Any

from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import AUS

Colour = tuple[float, float, float]
HALF: Colour = (0.5, 0.5, 0.5)
IMAGENET_MEAN: Colour = (0.485, 0.456, 0.406)
IMAGENET_STD: Colour = (0.229, 0.224, 0.225)
DINOV2_PATCH = 14


@dataclass(frozen=True)
class Backbone:
    """What is known of a backbone without building it."""

    channels: int
    smallest_image: int
    hub_id: str | None  # its default weights on Hugging Face
    mean: Colour = IMAGENET_MEAN
    std: Colour = IMAGENET_STD
    blocks: int = 0  # Transformer blocks, after any of which it can be cut


BACKBONES = {
    "inception": Backbone(768, 43, "timm/inception_v3.tv_in1k", HALF, HALF),
    "vgg16": Backbone(4096, 32, "timm/vgg16.tv_in1k"),
    "dinov2_small": Backbone(384, DINOV2_PATCH, "facebook/dinov2-small", blocks=12),
    "dinov2_base": Backbone(768, DINOV2_PATCH, "facebook/dinov2-base", blocks=12),
    "dinov2_large": Backbone(1024, DINOV2_PATCH, "facebook/dinov2-large", blocks=24),
    "dinov2_giant": Backbone(1536, DINOV2_PATCH, "facebook/dinov2-giant", blocks=40),
    "tiny": Backbone(48, 16, None, HALF, HALF),
}
INTERACTIONS = ("double", "single", "smm", "none")
SMOOTHINGS = ("ts", "bts", "none")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class ModelSpec:
    """The defaults are the paper's model. docs/settings.md explains each field."""

    backbone: str = "inception"
    backbone_blocks: int = 0  # 0 keeps them all
    image_size: int = 224
    mean: Colour = HALF
    std: Colour = HALF
    regions: int = 24  # U
    region_width: int = 24  # D
    heads: int = 4
    feedforward: int = 1024
    interaction: str = "double"
    smoothing: str = "ts"
    time_aware: bool = False
    initial_state: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            kind = type(field.default)
            self._require(
                type(getattr(self, field.name)) is kind, field.name, f"the type {kind.__name__}"
            )
        for name in ("mean", "std"):
            colour = getattr(self, name)
            self._require(len(colour) == 3 and all(map(math.isfinite, colour)), name, "3 numbers")
        self._require(min(self.std) > 0, "std", "numbers above 0")
        choices = {"backbone": BACKBONES, "interaction": INTERACTIONS, "smoothing": SMOOTHINGS}
        for name, allowed in choices.items():
            self._require(getattr(self, name) in allowed, name, f"one of {', '.join(allowed)}")
        for name in ("regions", "region_width", "heads", "feedforward"):
            self._require(getattr(self, name) >= 1, name, "1 or more")
        smallest, blocks = BACKBONES[self.backbone].smallest_image, BACKBONES[self.backbone].blocks
        wanted = f"0 to {blocks} with {self.backbone}" if blocks else "0: only DINOv2 can be cut"
        self._require(0 <= self.backbone_blocks <= blocks, "backbone_blocks", wanted)
        self._require(self.image_size >= smallest, "image_size", f"{smallest} or more")
        if self.backbone.startswith("dinov2"):
            whole_patches = self.image_size % DINOV2_PATCH == 0
            self._require(whole_patches, "image_size", f"a multiple of {DINOV2_PATCH} with DINOv2")
        whole_heads = self.region_width % self.heads == 0
        self._require(whole_heads, "region_width", f"a multiple of model.heads, {self.heads}")
        if self.interaction == "smm":
            self._require(self.regions >= len(AUS), "regions", "12 or more with SMM, one per AU")

    def settings(self) -> dict[str, Any]:
        """Those that a config holds. The normalisation belongs to the weights."""
        return {name: value for name, value in vars(self).items() if name not in ("mean", "std")}

    def _require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            raise UserError(f"model.{name} is {getattr(self, name)!r}; use {wanted}.")
