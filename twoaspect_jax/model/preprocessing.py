"""From 112 px bytes to a backbone's input, on the device."""

import jax
import jax.numpy as jnp
from jax import Array

from twoaspect_jax.model.precision import products_in
from twoaspect_jax.model.spec import ModelSpec


def to_planes(faces: Array) -> Array:
    """uint8 [frames, rows, columns, 3] to float32 [3, frames, rows, columns] in [0, 1]."""
    return jnp.moveaxis(faces, -1, 0).astype(jnp.float32) / 255


def resize_matrix(source: int, target: int) -> Array:
    """[target, source]: a bilinear resize along one axis, antialiased when it shrinks."""
    return jax.image.resize(jnp.eye(source), (target, source), "bilinear")


def resample(planes: Array, rows: Array, columns: Array, spec: ModelSpec) -> Array:
    """Normalises, then applies [size, 112] matrices: one pair for all frames, or one for each."""
    mean, std = (jnp.array(value).reshape(3, 1, 1, 1) for value in (spec.mean, spec.std))
    planes = (planes - mean) / std
    with products_in(jnp.float32):  # half precision would round away the pixels' low bits
        return jnp.moveaxis(rows @ (planes @ columns.swapaxes(-1, -2)), 0, -1)


def preprocess(faces: Array, spec: ModelSpec) -> Array:
    """uint8 [frames, 112, 112, 3] to float32 [frames, size, size, 3]."""
    matrix = resize_matrix(faces.shape[1], spec.image_size)
    return resample(to_planes(faces), matrix, matrix, spec)
