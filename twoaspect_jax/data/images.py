"""Image files to upright 8-bit RGB arrays."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from PIL import Image, ImageOps, ImageSequence

from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.labels import FACE_SIZE

pillow_heif.register_heif_opener()

IMAGE_SUFFIXES = {
    *(".apng", ".avif", ".bmp", ".dib", ".heic", ".heif", ".hif", ".j2k"),
    *(".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm"),
    *(".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
# Not JPEG or HEIF: their further pictures are depth maps and previews.
MAY_BE_ANIMATED = frozenset({".apng", ".avif", ".png", ".tif", ".tiff", ".webp"})
# Pillow's names. It knows more, but some of those would run another program.
OPENCV_FORMATS = ("JPEG", "PNG", "BMP", "JPEG2000", "PPM", "TIFF", "WEBP")
FORMATS = (*OPENCV_FORMATS, "AVIF", "DIB", "GIF", "HEIF", "TGA")
MAX_PIXELS = 150_000_000  # an 8K frame has 33 million
TOO_LARGE = f"is over the limit of {MAX_PIXELS // 10**6} megapixels; shrink it first."


def check_size(name: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(f"{name}, at {width}x{height}, {TOO_LARGE}")


def decode(data: bytes) -> np.ndarray:
    """OpenCV applies the EXIF orientation and converts grey, palette, alpha and 16 bits."""
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


def encode_png(pixels: np.ndarray) -> bytes:
    return cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()


def read_image(path: Path) -> tuple[np.ndarray, bytes | None]:
    """The pixels, and the bytes that they came from if `decode` takes those."""
    with _opened(path) as (image, data):
        if image.format not in (*OPENCV_FORMATS, "MPO"):  # a JPEG with previews
            return _pixels(image), None
    pixels = decode(data)
    if pixels is None:
        raise UserError(f"{path} is damaged or cut short; replace it.")
    return pixels, data


def is_animation(path: Path) -> bool:
    """Or a TIFF of several pages. Whatever is wrong with a file is told when it is read."""
    if path.suffix.lower() in MAY_BE_ANIMATED:
        with suppress(Exception), Image.open(path, formats=FORMATS) as image:
            return image.format not in ("HEIF", "MPO") and getattr(image, "is_animated", False)
    return False


def read_animation(path: Path) -> Iterator[tuple[float | None, np.ndarray]]:
    """Each frame's time in seconds, or None for a page, and its pixels."""
    with _opened(path) as (image, _):
        milliseconds = 0.0
        for frame in ImageSequence.Iterator(image):
            check_size(path, *frame.size)
            pixels, duration = _pixels(frame), frame.info.get("duration")
            yield None if duration is None else milliseconds / 1000, pixels
            milliseconds += duration or 0


def _pixels(image: Image.Image) -> np.ndarray:
    upright = ImageOps.exif_transpose(image)
    deep = upright.mode.startswith("I;16")  # Pillow would clip these at 255
    return as_rgb(np.asarray(upright, np.uint16) if deep else np.asarray(upright.convert("RGB")))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Image.Image, bytes]]:
    """Its size is checked from the header, before anything is decoded."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            check_size(path, *image.size)
            yield image, data
    except Image.DecompressionBombError:
        raise UserError(f"{path} {TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        cause = "is not an image, or its header is damaged" if data else "is empty"
        raise UserError(f"{path} {cause}; replace it.") from None
    except (EOFError, OSError, RuntimeError, SyntaxError, ValueError) as error:  # by format
        raise UserError(f"{path} is damaged or cut short: {one_line(error)}; replace it.") from None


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


def as_face(crop: np.ndarray, side: int = FACE_SIZE) -> np.ndarray:
    """A crop of any size, at the size that the model takes."""
    if crop.shape[:2] == (side, side):
        return crop
    method = cv2.INTER_AREA if min(crop.shape[:2]) > side else cv2.INTER_LINEAR
    return cv2.resize(crop, (side, side), interpolation=method)


def read_face(path: Path) -> np.ndarray:
    return as_face(read_image(path)[0])


# Pillow warns from 89 megapixels on; check_size is the limit here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
