"""A backbone turns images into feature maps. Each has a file, which ends in its entry."""

from twoaspect_jax.model.backbones import dinov2, inception, registry, tiny, vgg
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
    dinov2_small=dinov2.SMALL,
    dinov2_base=dinov2.BASE,
    dinov2_large=dinov2.LARGE,
    dinov2_giant=dinov2.GIANT,
    tiny=tiny.ENTRY,
)
