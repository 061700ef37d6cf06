"""Recognises what a PyTorch state dict holds, and converts it."""

import dataclasses
from typing import Any

from twoaspect_jax.errors import UserError
from twoaspect_jax.model.spec import BACKBONES, IMAGENET_MEAN, IMAGENET_STD, ModelSpec
from twoaspect_jax.weights import pytorch_backbones as backbones
from twoaspect_jax.weights.pytorch_heads import SMM_EMOTIONNET, TWO_ASPECT, Layout, head
from twoaspect_jax.weights.saved import SavedModel, weight_shapes
from twoaspect_jax.weights.state_dict import Tensors, Translation

# A whole model keeps Inception's layers in a list, where they are known by position.
INCEPTION_LAYERS = (
    *("Conv2d_1a_3x3", "Conv2d_2a_3x3", "Conv2d_2b_3x3", "pool", "Conv2d_3b_1x1", "Conv2d_4a_3x3"),
    *("pool", "Mixed_5b", "Mixed_5c", "Mixed_5d", "Mixed_6a", "Mixed_6b", "Mixed_6c", "Mixed_6d"),
    "Mixed_6e",
)
# What SMM-EmotionNet's tensors do not tell.
SMM_SETTINGS = {"interaction": "smm", "heads": 8, "image_size": 299, "initial_state": False}


def convert(tensors: Tensors, source: object, **settings: Any) -> SavedModel:
    """`settings` are ModelSpec's fields, for what the tensors' shapes cannot tell."""

    def holds(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in tensors)

    if holds(SMM_EMOTIONNET.backbone):
        return _whole_model(tensors, source, SMM_EMOTIONNET, SMM_SETTINGS | settings)
    if holds(TWO_ASPECT.backbone) or holds(TWO_ASPECT.prefix):
        return _whole_model(tensors, source, TWO_ASPECT, settings)
    if holds("Mixed_"):
        name, translate = "inception", backbones.inception_alone
    elif holds("features."):
        name, translate = "vgg16", backbones.vgg16
    elif "embeddings.cls_token" in tensors:
        sizes = {b.channels: name for name, b in BACKBONES.items() if name.startswith("dinov2")}
        name = sizes.get(tensors["embeddings.cls_token"].shape[-1], "dinov2_small")
        translate = backbones.dinov2
    else:
        raise UserError(
            f"{source} holds none of Inception V3, VGG16, DINOv2, a Two-Aspect model and "
            f"SMM-EmotionNet; its first keys are {list(tensors)[:3]}."
        )
    known: dict[str, Any] = {"mean": BACKBONES[name].mean, "std": BACKBONES[name].std}
    spec = ModelSpec(backbone=name, **known | settings)
    translation = Translation(tensors, weight_shapes(spec, whole=False))
    translate(translation)
    return SavedModel(spec, translation.finish(source), trained=())


def _whole_model(
    tensors: Tensors, source: object, layout: Layout, settings: dict[str, Any]
) -> SavedModel:
    sized_by = {
        "regions": "AU_attention_map_module.0.bias",
        "region_width": "AU_Metric_Modules.0.fc.bias",
        "feedforward": f"{layout.blocks[0]}.linear1.bias",
    }
    keys = {field: layout.prefix + key for field, key in sized_by.items()}
    sizes: dict[str, Any] = {
        field: tensors[key].size for field, key in keys.items() if key in tensors
    }
    spec = dataclasses.replace(ModelSpec(mean=IMAGENET_MEAN, std=IMAGENET_STD), **sizes | settings)
    translation = Translation(tensors, weight_shapes(spec))
    backbones.inception(
        translation, lambda name: f"{layout.backbone}.{INCEPTION_LAYERS.index(name)}"
    )
    head(translation, spec, layout)
    return SavedModel(spec, translation.finish(source))
