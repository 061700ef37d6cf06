"""Draws each face's box on its picture, and beside the picture a card with its results."""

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
STRIP_WIDTH, GAP, TAG = 296, 8, 16  # the cards' room, and the side of a box's number
AUS_A_LINE, MOST_CARDS = 4, 12
SMOOTH_FROM = 3  # pixels to a unit. Pillow has no antialiasing, so smaller cards are enlarged.
WHITE, GREY, DARK = "#ffffff", "#b9c0c9", "#0b0d10"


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
    colour_of = {face.id: colours.get(face.expression or "", WHITE) for face in faces}
    for face, box in zip(faces, boxes, strict=True):
        colour = colour_of[face.id]
        line = max(round(min(2.5 * unit, (box[2] - box[0]) / 25)), 1)
        pen.rounded_rectangle(box.tolist(), 3 * line, None, colour, line)
        size = np.array([TAG * (0.4 + 0.6 * len(str(face.id))), TAG]) * unit
        if (tag := _free_place(size, box, boxes, image.size)) is not None:
            pen.rounded_rectangle(tag.tolist(), 4 * unit, colour)
            middle = tuple((tag[:2] + tag[2:]) / 2)
            pen.text(middle, str(face.id), DARK, _font(round(12 * unit), bold=True), "mm")

    # Cards have a strip of their own, where they can hide no one.
    page = Image.new("RGB", (image.width + round(STRIP_WIDTH * unit), image.height), DARK)
    page.paste(image)
    largest = sorted(faces, key=lambda face: -face.box[3])[:MOST_CARDS]
    if largest:
        cell = np.array([CARD_WIDTH, _card_height(largest[0])]) + GAP
        room = np.array([STRIP_WIDTH, image.height / unit]) - GAP
        columns, scale = _grid(len(largest), room / cell)
        for index, face in enumerate(sorted(largest, key=lambda face: face.id)):
            card = _card(face, colour_of[face.id], scale * unit)
            corner = unit * (GAP + scale * cell * divmod(index, columns)[::-1]) + (image.width, 0)
            page.paste(card, corner.astype(int).tolist(), card)
    return np.asarray(page)


def _grid(cards: int, room: np.ndarray) -> tuple[int, float]:
    """The columns that let the cards be largest, and their scale. `room` is counted in cards."""
    scales = {n: min(room / (n, math.ceil(cards / n))) for n in range(1, cards + 1)}
    return max(scales.items(), key=lambda choice: choice[1])


def _free_place(
    size: np.ndarray, box: np.ndarray, boxes: list[np.ndarray], bounds: tuple[int, int]
) -> np.ndarray | None:
    """Above the box, below, right or left: the first that is in the picture and on no face."""
    (width, height), (left, top, right, bottom) = size + 1, box
    for corner in (left, top - height), (left, bottom + 1), (right + 1, top), (left - width, top):
        start, end = np.array(corner), corner + size
        hides = any((start < other[2:]).all() and (end > other[:2]).all() for other in boxes)
        if not hides and (start >= 0).all() and (end <= bounds).all():
            return np.concatenate([start, end])
    return None


def _has_dial(face: Face) -> bool:
    return face.valence is not None or face.arousal is not None


def _card_height(face: Face) -> int:
    return TITLE + DIAL * _has_dial(face) + AU_LINE * math.ceil(len(face.aus) / AUS_A_LINE) + 4


def _card(face: Face, colour: str, unit: float) -> Image.Image:
    """It has a part for each task that the model was trained for."""
    supersampling = math.ceil(SMOOTH_FROM / unit)
    scale = supersampling * unit
    has_dial, height = _has_dial(face), _card_height(face)
    aus_top = TITLE + DIAL * has_dial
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

    pen.rounded_rectangle(at(0, 0, CARD_WIDTH, height), 9 * scale, "#1a1f27")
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
    return card.reduce(supersampling)
