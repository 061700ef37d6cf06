"""Draws a cartoon face whose brows, eyes, cheeks and mouth follow its labels."""

from dataclasses import dataclass

import cv2
import numpy as np

from twoaspect_jax.labels import CHALLENGE, FACE_SIZE

Colour = np.ndarray  # RGB, 0 to 255
AU_NUMBERS = [int(name.removeprefix("AU")) for name in CHALLENGE.action_units]
SUBPIXEL_BITS = 4
INK, WHITE = np.array([35, 25, 25]), np.array([245, 245, 240])
CHEEK_TINTS = {  # as in comics: red with anger, green with disgust, blue with sadness
    "Anger": (225, 30, 30),
    "Disgust": (90, 185, 60),
    "Fear": (225, 230, 255),
    "Happiness": (255, 115, 185),
    "Sadness": (70, 115, 235),
    "Surprise": (255, 225, 60),
    "Other": (150, 70, 200),
}


@dataclass(frozen=True)
class Person:
    skin: Colour
    hair: Colour
    iris: Colour
    lips: Colour
    wall: Colour
    width: float
    hairline: float
    eye_spacing: float
    mouth_width: float

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Person":
        tone = rng.random()
        skin = tone * np.array([250, 215, 185]) + (1 - tone) * np.array([150, 105, 75])
        return cls(
            skin=skin + rng.uniform(-8, 8, 3),
            hair=rng.uniform(10, 90) * np.array([1.3, 0.9, 0.6]),
            iris=rng.uniform(20, 120, 3),
            lips=np.array([170, 50, 60]) + rng.uniform(-20, 20, 3),
            wall=rng.uniform(50, 220, 3),
            width=rng.uniform(45, 52),
            hairline=rng.uniform(4, 12),
            eye_spacing=rng.uniform(17, 20),
            mouth_width=rng.uniform(17, 20),
        )


class Canvas:
    """Coordinates are pixels, with x counted from the face's middle line."""

    def __init__(self, colour: Colour):
        self.pixels = np.full((FACE_SIZE, FACE_SIZE, 3), colour, np.uint8)

    def _points(self, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        return [(np.stack([x + FACE_SIZE / 2, y], axis=1) * 2**SUBPIXEL_BITS).astype(np.int32)]

    def fill(self, x: np.ndarray, y: np.ndarray, colour: Colour) -> None:
        cv2.fillPoly(self.pixels, self._points(x, y), colour.tolist(), cv2.LINE_AA, SUBPIXEL_BITS)

    def oval(
        self, x: float, y: float, half_width: float, half_height: float, colour: Colour
    ) -> None:
        angles = np.linspace(0, 2 * np.pi, 32)
        self.fill(x + half_width * np.cos(angles), y + half_height * np.sin(angles), colour)

    def line(self, x: list[float], y: list[float], colour: Colour, thickness: int = 2) -> None:
        points = self._points(np.array(x), np.array(y))
        cv2.polylines(
            self.pixels, points, False, colour.tolist(), thickness, cv2.LINE_AA, SUBPIXEL_BITS
        )


def draw_face(person: Person, labels: np.ndarray, strength: float = 1.0) -> np.ndarray:
    """uint8 RGB [112, 112, 3] for a complete row of labels. `strength` scales the cheeks' tint."""
    valence, arousal, expression = labels[0], labels[1], CHALLENGE.expressions[int(labels[2])]
    au = dict(zip(AU_NUMBERS, labels[3:], strict=True))
    crease = 0.45 * person.skin
    canvas = Canvas(person.wall)
    canvas.oval(0, 45, person.width + 6, 58, person.hair)
    canvas.oval(0, 64, person.width, 64 - person.hairline, person.skin)
    for side in (-1, 1):
        eye = side * person.eye_spacing
        tint = np.array(CHEEK_TINTS.get(expression, person.skin))
        canvas.oval(side * 32, 72 - 3 * au[6], 11, 9, person.skin + strength * (tint - person.skin))

        opening = 6 + 4 * arousal
        canvas.oval(eye, 50, 10, opening, WHITE)
        canvas.oval(eye, 50, 3.5, min(opening, 3.5), person.iris)
        if au[7]:  # lids tighten
            canvas.line([eye - 11, eye, eye + 11], [52, 50 + opening, 52], INK, 3)
        if au[6]:  # cheeks rise, and the eyes' corners crease
            for rise in (-5, 4):
                canvas.line([eye + side * 14, eye + side * 23], [51, 51 + rise], crease)

        brow = [34 - 9 * au[1] + 2 * au[4], 32 - 4 * au[1] - 4 * au[2], 35 - 11 * au[2]]
        canvas.line([eye - side * 10, eye, eye + side * 12], brow, person.hair, 3)
        if au[4]:  # brows knit
            canvas.line([side * 3, side * 2], [28, 44], crease)
        if au[10]:  # the upper lip rises
            canvas.line([side * 8, side * 14, side * 18], [64, 69, 77], crease, 3)
    canvas.line([-5, 0, 5], [68, 71, 68], crease, 1)
    _draw_mouth(canvas, person, valence, au)
    return canvas.pixels


def _draw_mouth(canvas: Canvas, person: Person, valence: float, au: dict[int, float]) -> None:
    across = np.linspace(-1, 1, 15)
    half_width = person.mouth_width + 5 * au[12] - 7 * au[23]
    x, middle = half_width * across, 88 - 13 * valence * (across**2 - 0.4)
    bulge = np.sqrt(1 - across**2)

    def band(above: float, below: float, colour: Colour) -> None:
        edges = middle - above * bulge, (middle + below * bulge)[::-1]
        canvas.fill(np.concatenate([x, x[::-1]]), np.concatenate(edges), colour)

    above, below = 3 * au[25], 2 * au[25] + 9 * au[26]
    band(above + 3.5, below + 4, 0.3 * person.lips if au[24] else person.lips)  # pressed lips
    band(above + 0.4, below + 0.4, INK)
    if au[25]:
        band(above, 1.5, WHITE)
    for side in (-1, 1):
        corner, height = side * (half_width + 2), middle[0]
        if au[12]:  # corners pulled up
            canvas.line([corner - side * 2, corner + side * 4], [height - 6, height + 2], INK)
        if au[15]:  # corners pulled down
            canvas.line([corner, corner + side * 2], [height, height + 13], INK, 3)


def photograph(face: np.ndarray, pose: np.ndarray, hand: float | None, skin: Colour) -> np.ndarray:
    """Applies pose and light, six numbers of about unit size. `hand` is how far across one is."""
    tilt, zoom, right, down, brightness, sidelight = pose
    matrix = cv2.getRotationMatrix2D((FACE_SIZE / 2, FACE_SIZE / 2), 4 * tilt, 1 + 0.03 * zoom)
    matrix[:, 2] += 2 * right, 2 * down
    face = cv2.warpAffine(face, matrix, (FACE_SIZE, FACE_SIZE), borderMode=cv2.BORDER_REPLICATE)
    if hand is not None:
        centre = round(hand * FACE_SIZE), 84
        cv2.ellipse(face, centre, (40, 32), 20, 0, 360, (0.9 * skin).tolist(), -1, cv2.LINE_AA)
    light = 1 + 0.1 * brightness + 0.1 * sidelight * np.linspace(-1, 1, FACE_SIZE)[:, None]
    return (face * light.astype(np.float32)).clip(0, 255).astype(np.uint8)
