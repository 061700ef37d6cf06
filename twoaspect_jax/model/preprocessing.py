"""From 112 px bytes to a backbone's input, on the device."""

import jax
import jax.numpy as jnp
from jax import Array

from twoaspect_jax.model.precision import products_in
from twoaspect_jax.model.spec import ModelSpec


def to_unit_range(faces: Array) -> Array:
    """From uint8 to float32 in [0, 1]."""
    return jnp.asarray(faces, jnp.float32) / 255


def resize_matrix(source: int, target: int) -> Array:
    """[target, source]: a bilinear resize along one axis, antialiased when it shrinks."""
    return jax.image.resize(jnp.eye(source), (target, source), "bilinear")


def resample(planes: Array, rows: Array, columns: Array) -> Array:
    """From [3, frames, rows, columns] to images, by one pair of matrices or one for each frame."""
    with products_in(jnp.float32):  # half precision would round away the pixels' low bits
        return jnp.moveaxis(rows @ (planes @ columns.swapaxes(-1, -2)), 0, -1)


def preprocess(images: Array, spec: ModelSpec) -> Array:
    """RGB in [0, 1] of any size to normalised [frames, size, size, 3]."""
    images = (images - jnp.array(spec.mean)) / jnp.array(spec.std)
    if images.shape[1:3] == (spec.image_size, spec.image_size):
        return images
    rows, columns = (resize_matrix(side, spec.image_size) for side in images.shape[1:3])
    return resample(jnp.moveaxis(images, -1, 0), rows, columns)
