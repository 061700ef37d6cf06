"""Image files to upright 8-bit RGB arrays."""

import io
import warnings
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import FACE_SIZE

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
MAX_PIXELS = 150_000_000  # an 8K frame has 33 million
TOO_LARGE = f"is over the limit of {MAX_PIXELS // 10**6} megapixels; shrink it first."


def check_size(name: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(f"{name}, at {width}x{height}, {TOO_LARGE}")


def decode(data: bytes) -> np.ndarray:
    """OpenCV applies the EXIF orientation and converts grey, palette, alpha and 16 bits."""
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


def read_image(path: Path) -> tuple[np.ndarray, bytes]:
    """The pixels, and the bytes that they came from."""
    try:
        data = path.read_bytes()
        with Image.open(io.BytesIO(data)) as header:  # learns the size without decoding
            check_size(path, *header.size)
    except Image.DecompressionBombError:
        raise UserError(f"{path} {TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        cause = "is not an image, or its header is damaged" if data else "is empty"
        raise UserError(f"{path} {cause}; replace it.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None
    pixels = decode(data)
    if pixels is None:
        raise UserError(f"{path} is damaged or cut short; replace it.")
    return pixels, data


def as_rgb(image: np.ndarray) -> np.ndarray:
    """A grey, RGB or RGBA array of 8 or 16 bits, as its file would be read."""
    image = np.asarray(image)
    layers = image[..., None] if image.ndim == 2 else image
    known = layers.ndim == 3 and layers.shape[2] in (1, 3, 4) and image.size
    if not known or image.dtype not in (np.uint8, np.uint16):
        raise UserError(
            f"A frame is {image.dtype} of shape {image.shape}; give uint8 RGB [height, width, 3]."
        )
    check_size("A frame", image.shape[1], image.shape[0])
    if layers.dtype == np.uint16:
        layers = (layers >> 8).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(layers[..., :3], (*image.shape[:2], 3)))


def as_face(crop: np.ndarray) -> np.ndarray:
    """An aligned crop of any size, at the size that the model takes."""
    if crop.shape[:2] == (FACE_SIZE, FACE_SIZE):
        return crop
    method = cv2.INTER_AREA if min(crop.shape[:2]) > FACE_SIZE else cv2.INTER_LINEAR
    return cv2.resize(crop, (FACE_SIZE, FACE_SIZE), interpolation=method)


def read_face(path: Path) -> np.ndarray:
    return as_face(read_image(path)[0])


# Pillow warns from 89 megapixels on; check_size is the limit here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
