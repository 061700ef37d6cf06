"""Everything that decides a model's shape. It is saved beside the weights."""

import math
from dataclasses import dataclass, fields
from typing import Any

from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import CHALLENGE, LabelSet

Colour = tuple[float, float, float]
HALF: Colour = (0.5, 0.5, 0.5)
IMAGENET_MEAN: Colour = (0.485, 0.456, 0.406)
IMAGENET_STD: Colour = (0.229, 0.224, 0.225)

INTERACTIONS = ("double", "single", "smm", "none")
POOLINGS = ("convolution", "attention")
SMOOTHINGS = ("ts", "bts", "none")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
NOT_SETTINGS = ("mean", "std", "label_set", "au_tokens")  # the weights or the data decide these


@dataclass(frozen=True)
class ModelSpec:
    """The defaults are the paper's model. docs/settings.md explains each field."""

    backbone: str = "inception"
    backbone_blocks: int = 0  # 0 keeps them all
    averaged_blocks: int = 1
    image_size: int = 224
    mean: Colour = HALF
    std: Colour = HALF
    regions: int = 24  # U
    region_width: int = 24  # D
    region_pooling: str = "convolution"
    heads: int = 4
    feedforward: int = 1024
    query_width: int = 0  # 0 gives each head all of D
    region_dropout: float = 0.3
    interaction: str = "double"
    smoothing: str = "ts"
    time_aware: bool = False
    initial_state: bool = True
    label_set: LabelSet = CHALLENGE
    au_tokens: tuple[int, ...] = ()  # with SMM, the token that each AU reads; empty for the first

    def __post_init__(self) -> None:
        for field in fields(self):
            kind, value = type(field.default), getattr(self, field.name)
            self.require(type(value) is kind, field.name, f"the type {kind.__name__}")
        for name in ("mean", "std"):
            colour = getattr(self, name)
            self.require(len(colour) == 3 and all(map(math.isfinite, colour)), name, "3 numbers")
        self.require(min(self.std) > 0, "std", "numbers above 0")
        choices = {"region_pooling": POOLINGS, "interaction": INTERACTIONS, "smoothing": SMOOTHINGS}
        for name, allowed in choices.items():
            self.require(getattr(self, name) in allowed, name, f"one of {', '.join(allowed)}")
        sizes = "averaged_blocks", "image_size", "regions", "region_width", "heads", "feedforward"
        for name in sizes:
            self.require(getattr(self, name) >= 1, name, "1 or more")
        for name in ("region_width", "query_width"):
            whole_heads = getattr(self, name) % self.heads == 0 <= getattr(self, name)
            self.require(whole_heads, name, f"a multiple of model.heads, {self.heads}")
        self.require(0 <= self.region_dropout < 1, "region_dropout", "0 or more, and less than 1")

        aus = len(self.label_set.action_units)
        if self.interaction == "smm":
            self.require(self.regions >= aus, "regions", f"{aus} or more with SMM, one per AU")
        if self.au_tokens:
            valid = len(self.au_tokens) == aus and set(self.au_tokens) <= set(range(self.regions))
            self.require(valid, "au_tokens", "a region's index for each AU")

    def settings(self) -> dict[str, Any]:
        """The fields that a config holds."""
        return {name: value for name, value in vars(self).items() if name not in NOT_SETTINGS}

    def require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            raise UserError(f"model.{name} is {getattr(self, name)!r}; use {wanted}.")
