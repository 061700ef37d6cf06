"""The paper's augmentation and an optional warp, frame by frame, on the device."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.ndimage import map_coordinates
from ml_collections import ConfigDict

from twoaspect_jax.model.preprocessing import resample, resize_matrix
from twoaspect_jax.training.batches import Batch

ENLARGEMENT = 228 / 224  # before the random crop
JITTER_CHANCE, JITTER, HUE_JITTER = 0.8, 0.4, 0.1


def paper_augmentation(config: ConfigDict, key: Array, batch: Batch) -> Array:
    """From faces in [0, 1] to images of the model's size. Colour comes first, on fewer pixels."""
    frames, face_size = batch.faces.shape[:2]
    chance, *colour, top, left, mirror = jax.random.uniform(key, (8, frames, 1, 1))
    brightness, contrast, saturation, hue = (
        jnp.where(chance < JITTER_CHANCE, 2 * draw - 1, 0) for draw in colour
    )
    brightness, contrast, saturation = (1 + JITTER * x for x in (brightness, contrast, saturation))
    planes = jnp.moveaxis(batch.faces, -1, 0)
    planes = jitter(planes, brightness, contrast, saturation, HUE_JITTER * hue)
    if config.train.warp:
        draws = jax.random.uniform(jax.random.fold_in(key, 1), (4, frames, 1, 1), minval=-1)
        turn, zoom, down, right = config.train.warp * draws
        planes = warp(planes, 2 * turn, jnp.exp(zoom), down / 2, right / 2)

    # Resizing, cropping and mirroring are all one matrix an axis.
    size = config.model.image_size
    enlarged = round(size * ENLARGEMENT)
    matrix = resize_matrix(face_size, enlarged)
    top, left = ((draw[:, 0] * (enlarged - size + 1)).astype(int) for draw in (top, left))
    line = jnp.arange(size)
    columns = left + jnp.where(mirror[:, 0] < 0.5, line[::-1], line)
    return resample(planes, matrix[top + line], matrix[columns])


def warp(planes: Array, turn: Array, zoom: Array, down: Array, right: Array) -> Array:
    """Turns by radians and zooms about the centre, and shifts by a fraction of the side."""
    side = planes.shape[-1]
    centre = (side - 1) / 2
    y, x = jnp.indices((side, side)) - centre
    y, x = (y - down * side) / zoom, (x - right * side) / zoom
    cos, sin = jnp.cos(turn), jnp.sin(turn)
    sources = [centre + cos * y + sin * x, centre + cos * x - sin * y]
    sample = jax.vmap(partial(map_coordinates, order=1, mode="nearest"))  # over the frames
    return jax.vmap(sample, (0, None))(planes, sources)


def jitter(
    planes: Array, brightness: Array, contrast: Array, saturation: Array, hue: Array
) -> Array:
    """torchvision's four adjustments, in this order, on [3, frames, rows, columns] in [0, 1]."""

    def blend(planes: Array, other: Array | float, factor: Array) -> Array:
        return jnp.clip(other + factor * (planes - other), 0, 1)

    def grey(planes: Array) -> Array:
        return 0.2989 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2]

    planes = blend(planes, 0.0, brightness)
    planes = blend(planes, grey(planes).mean(axis=(1, 2), keepdims=True), contrast)
    return _rotate_hue(blend(planes, grey(planes), saturation), hue)


def _rotate_hue(planes: Array, turns: Array) -> Array:
    red, green, blue = planes
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    # Hue is counted in sixths of a turn and times the chroma, which spares a division.
    hue = jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = jnp.where(value == red, green - blue, hue) + 6 * turns * chroma
    angle = hue + jnp.array([5.0, 3.0, 1.0]).reshape(3, 1, 1, 1) * chroma
    angle += 6 * chroma * ((angle < 0).astype(angle.dtype) - (angle >= 6 * chroma))
    return value - jnp.clip(jnp.minimum(angle, 4 * chroma - angle), 0, chroma)
