"""The kinds of ViT: DINOv2 (Oquab et al., arXiv 2304.07193), supervised ones, and MAE's.

The last two are named as timm names them, such as vit_base_patch16_224 and mae_base_patch16_224.
"""

import math
import re
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from twoaspect_jax.model.backbones.registry import Backbone, Keys
from twoaspect_jax.model.backbones.vit import ViT
from twoaspect_jax.model.spec import HALF

SIZES = {  # width, depth and heads
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
    "giant": (1536, 40, 24),
}
# Smaller MAEs differ in their number of heads, which no tensor tells.
NAME = re.compile(
    r"(?P<kind>vit(?=_(tiny|small|base|large|huge))|mae(?=_(base|large|huge)))"
    r"_(?P<size>[a-z]+)_patch(?P<patch>[1-9]\d?)_(?P<pixels>[1-9]\d\d)"
)
VIT_BASE = "hf://google/vit-base-patch16-224@3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3"

KEYS: Keys = {
    # What follows the encoder: classifiers, MAE's decoder, and FSFM's other heads
    r"^(head|classifier|(vit\.)?pooler|projector|predictor)\.|^(rep_)?decoder|mask_token$": None,
    # transformers' names
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "embed",
    r"^embeddings\.cls_token": "class_token",
    r"^embeddings\.position_embeddings": "positions",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attention",
    r"attention\.output\.dense": "attention.out",
    r"layer_scale(\d)\.lambda1": r"scale\1",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
    # timm's, which are MAE's and those of DINOv2's own repository
    r"^patch_embed\.proj": "embed",
    r"^cls_token": "class_token",
    r"^pos_embed": "positions",
    r"attn\.qkv": ("attention.query", "attention.key", "attention.value"),
    r"attn\.proj": "attention.out",
    r"ls(\d)\.gamma": r"scale\1",
    r"^fc_norm": "norm",
    # Either's
    r"mlp\.(fc1|weights_in|w12)|intermediate\.dense": "expand",
    r"mlp\.(fc2|weights_out|w3)|output\.dense": "shrink",
    r"\.key\.bias$": None,
}


def _entry(size: str, patch: int, grid: int, options: dict[str, Any], **fields: Any) -> Backbone:
    width, depth, heads = SIZES[size]
    build = partial(ViT, width=width, heads=heads, patch=patch, grid=grid, **options)
    return Backbone(
        build, width, keys=KEYS, patch_size=patch, depth=depth, can_average=True, **fields
    )


def _dinov2(size: str, revision: str = "") -> Backbone:
    options = {"layer_scale": True, "gated": size == "giant"}
    return _entry(size, 14, 37, options, weights=f"hf://facebook/dinov2-{size}{revision}")


DINOV2 = {
    "dinov2_small": _dinov2("small", "@ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    "dinov2_base": _dinov2("base", "@f9e44c814b77203eaa57a6bdbbd535f21ede1415"),
    "dinov2_large": _dinov2("large", "@47b73eefe95e8d44ec3623f8890bd894b6ea2d6c"),
    "dinov2_giant": _dinov2("giant"),
}


@cache
def entry_named(name: str) -> Backbone | None:
    if not (match := NAME.fullmatch(name)):
        return None
    patch, pixels = int(match["patch"]), int(match["pixels"])
    entry = partial(_entry, match["size"], patch, pixels // patch, {}, image_size=pixels)
    if match["kind"] == "mae":
        return entry(weights=f"hf://timm/{name.replace('mae', 'vit')}.mae")
    usual = VIT_BASE if name == "vit_base_patch16_224" else f"hf://timm/{name}.augreg_in21k_ft_in1k"
    return entry(weights=usual, mean=HALF, std=HALF)


def name_of(tensors: Mapping[str, np.ndarray], heads: int = 0) -> str:
    """The kind of ViT that a PyTorch file's sizes speak for, or "". All else may still misfit.

    `heads` is 0 where it is unknown.
    """

    def find(pattern: str) -> np.ndarray | None:
        return next((tensor for key, tensor in tensors.items() if re.search(pattern, key)), None)

    patches = find(r"(patch_embed\.proj|patch_embeddings\.projection)\.weight$")
    positions = find(r"(^pos_embed|embeddings\.position_embeddings)$")
    if patches is None or positions is None or (patches.ndim, positions.ndim) != (4, 3):
        return ""
    size = next((size for size, (width, *_) in SIZES.items() if width == len(patches)), "")
    if not size or heads not in (0, SIZES[size][-1]):
        return ""
    if find(r"ls1\.gamma|layer_scale1") is not None:
        return f"dinov2_{size}"
    # MAE's positions are fixed, with zeros for the class token, until fine-tuning adds fc_norm.
    is_mae = not positions[0, 0].any() or "fc_norm.weight" in tensors
    patch, grid = patches.shape[-1], math.isqrt(positions.shape[1] - 1)
    return f"{'mae' if is_mae else 'vit'}_{size}_patch{patch}_{patch * grid}"
