"""A backbone turns images into feature maps. Each has a file, which ends in its entry."""

from twoaspect_jax.model.backbones import efficientnet, inception, registry, tiny, vgg, vit_entries
from twoaspect_jax.model.backbones.registry import (
    Backbone,
    UnknownBackbone,
    all_backbones,
    find_backbone,
    register_backbone,
)

__all__ = ["Backbone", "UnknownBackbone", "all_backbones", "find_backbone", "register_backbone"]

registry.BUILT_IN.update(
    inception=inception.ENTRY,
    vgg16=vgg.ENTRY,
    **vit_entries.DINOV2,
    efficientnet_b0=efficientnet.ENTRY,
    tf_efficientnet_b0=efficientnet.TENSORFLOW_ENTRY,
    tiny=tiny.ENTRY,
)
registry.FAMILIES["a ViT such as vit_base_patch16_224"] = vit_entries.entry_named
