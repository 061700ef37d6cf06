"""Draws each face's box, expression, active AUs and valence/arousal dial on its picture."""

import math
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from twoaspect_jax.inference.results import Face

SMALLEST_SIDE = 480  # smaller pictures are enlarged, so that the text can be read
# A card's width and its parts' heights, in units of a 480th of the picture's shorter side.
CARD_WIDTH, TITLE, DIAL, AU_LINE = 136, 42, 108, 14
AUS_A_LINE = 4
SUPERSAMPLING = 3  # Pillow draws shapes without antialiasing
WHITE, GREY = "#ffffff", "#b9c0c9"


@cache
def _font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", name), size)


@cache
def _fitted(text: str, size: float, width: float) -> float:
    """The font size, lowered until a user's own label fits."""
    return min(size, 100 * width / _font(100, bold=True).getlength(text))


def draw_overlay(
    pixels: np.ndarray, faces: tuple[Face, ...], colours: dict[str, str]
) -> np.ndarray:
    """`colours` has one for each expression."""
    image = Image.fromarray(pixels)
    zoom = min(max(SMALLEST_SIDE / min(image.size), 1), 6)
    image = image.resize((round(image.width * zoom), round(image.height * zoom)))
    unit, pen = min(image.size) / SMALLEST_SIDE, ImageDraw.Draw(image)
    boxes = [zoom * np.array([x, y, x + w, y + h]) for x, y, w, h in (face.box for face in faces)]
    for face, box in zip(faces, boxes, strict=True):
        colour = colours.get(face.expression or "", WHITE)
        pen.rounded_rectangle(box.tolist(), 8 * unit, None, colour, max(round(2.5 * unit), 1))
    taken = list(boxes)
    for face, box in zip(faces, boxes, strict=True):
        card = _card(
            face, colours.get(face.expression or "", WHITE), unit * (1 if len(faces) < 3 else 0.7)
        )
        place = _place(card.size, box, taken, image.size, 8 * unit)
        image.paste(card, place[:2].astype(int).tolist(), card)
        taken.append(place)
    return np.asarray(image)


def _place(
    size: tuple[int, int],
    box: np.ndarray,
    taken: list[np.ndarray],
    bounds: tuple[int, int],
    gap: float,
) -> np.ndarray:
    """Right of the box, left, below or above: the first that hides clearly least of the others."""
    (width, height), (left, top, right, bottom) = size, box
    corners = np.array(
        [
            (right + gap, top),
            (left - gap - width, top),
            (left, bottom + gap),
            (left, top - gap - height),
        ]
    ).clip(gap, np.array(bounds) - size - gap)
    places = np.concatenate([corners, corners + size], axis=1)[:, None]
    others = np.array(taken)
    overlap_start = np.maximum(places[..., :2], others[:, :2])
    overlaps = np.minimum(places[..., 2:], others[:, 2:]) - overlap_start
    hidden = overlaps.clip(0).prod(axis=-1).sum(axis=-1) / (width * height)
    return places[np.argmin(hidden + 0.1 * np.arange(len(places))), 0]


def _card(face: Face, colour: str, unit: float) -> Image.Image:
    """It has a part for each task that the model was trained for."""
    scale = SUPERSAMPLING * unit
    has_dial = face.valence is not None or face.arousal is not None
    aus_top = TITLE + DIAL * has_dial
    height = aus_top + AU_LINE * math.ceil(len(face.aus) / AUS_A_LINE) + 4
    card = Image.new("RGBA", (round(CARD_WIDTH * scale), round(height * scale)))
    pen = ImageDraw.Draw(card)

    def at(*coordinates: float) -> list[float]:
        return [scale * value for value in coordinates]

    def write(
        x: float, y: float, text: str, size: float, fill: str, anchor: str, bold: bool = False
    ) -> None:
        pen.text(
            (scale * x, scale * y), text, fill, _font(max(round(size * scale), 1), bold), anchor
        )

    pen.rounded_rectangle(at(0, 0, CARD_WIDTH, height), 9 * scale, (18, 22, 28, 222))
    title = face.expression or f"Face {face.id}"
    write(10, 21, title, _fitted(title, 14, CARD_WIDTH - 20), colour, "ls", bold=True)
    if face.expression:
        write(10, 35, f"face {face.id}, {face.expressions[face.expression]:.0%}", 10, GREY, "ls")

    if has_dial:
        x, y, radius, line = CARD_WIDTH / 2, TITLE + 52, 40, max(round(scale), 1)
        pen.rounded_rectangle(
            at(x - radius, y - radius, x + radius, y + radius), 5 * scale, "#2c333d"
        )
        dot_x, dot_y = x + radius * (face.valence or 0), y - radius * (face.arousal or 0)
        if face.valence is not None:
            pen.line(at(x - radius, y, x + radius, y), "#66707d", line)
            write(x, y + radius + 10, f"valence {face.valence:+.2f}", 9, GREY, "ms")
        if face.arousal is not None:
            pen.line(at(x, y - radius, x, y + radius), "#66707d", line)
            write(x, y - radius - 3, f"arousal {face.arousal:+.2f}", 9, GREY, "ms")
        pen.line(at(x, y, dot_x, dot_y), colour, 2 * line)
        pen.circle((scale * dot_x, scale * dot_y), 5 * scale, colour, WHITE, line)

    for index, au in enumerate(face.aus):
        row, column = divmod(index, AUS_A_LINE)
        left, top, on = 8 + 31 * column, aus_top + AU_LINE * row, au in face.active_aus
        pen.rounded_rectangle(
            at(left, top, left + 28, top + 12), 3 * scale, colour if on else "#2c333d"
        )
        ink = "#12161c" if on else "#7c8693"
        write(left + 14, top + 6, au, _fitted(au, 8, 26), ink, "mm", bold=on)
    return card.reduce(SUPERSAMPLING)
