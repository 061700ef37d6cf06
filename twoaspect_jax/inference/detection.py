"""Finds faces with YuNet, and aligns them as s-Aff-Wild2's crops are assumed to be."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from twoaspect_jax.data.images import as_face
from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import FACE_SIZE
from twoaspect_jax.weights import hub

YUNET_REPOSITORY, YUNET_FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
YUNET_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
DETECTION_SIZE = 640  # longer pictures are shrunk to this: YuNet finds faces of 10 to 300 px
CONFIDENCE = 0.8
# Where the eyes, the nose and the mouth's corners lie in a crop.
TEMPLATE = np.array(
    [
        (38.2946, 51.6963),
        (73.5318, 51.5014),
        (56.0252, 71.7366),
        (41.5493, 92.3655),
        (70.7299, 92.2041),
    ]
)

Box = tuple[float, float, float, float]  # x, y, width and height in the upright picture


@dataclass(frozen=True)
class Detection:
    box: Box
    crop: np.ndarray  # uint8 RGB [112, 112, 3]


def whole_picture(pixels: np.ndarray) -> list[Detection]:
    """In place of a detector, for pictures that are aligned crops already."""
    crop = as_face(pixels).copy()  # it waits for a batch, and a camera may reuse its buffer
    return [Detection((0, 0, pixels.shape[1], pixels.shape[0]), crop)]


def default_detector() -> Path:
    hint = "give a local copy with --detector"
    return hub.download(YUNET_REPOSITORY, YUNET_FILE, hint, sha256=YUNET_SHA256)


class FaceDetector:
    def __init__(self, path: Path | None = None, size: int = DETECTION_SIZE):
        path, self._size = path or default_detector(), size
        weights, no_config = np.fromfile(path, np.uint8), np.empty(0, np.uint8)
        # OpenCV 5 warns of an option that its own detector sets.
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
        try:
            self._yunet = cv2.FaceDetectorYN.create(
                "onnx", weights, no_config, (size, size), CONFIDENCE
            )
        except cv2.error:
            raise UserError(f"{path} is not a YuNet model; give {YUNET_FILE}.") from None

    def __call__(self, pixels: np.ndarray) -> list[Detection]:
        """The faces in an RGB picture, from left to right."""
        small, scale = _shrink(pixels, self._size / max(pixels.shape[:2]))
        self._yunet.setInputSize(small.shape[1::-1])
        _, faces = self._yunet.detect(cv2.cvtColor(small, cv2.COLOR_RGB2BGR))
        detections = []
        for face in [] if faces is None else faces:
            points = face[:14].reshape(7, 2) / scale  # the corner, the size and five landmarks
            box = tuple(points[:2].ravel().tolist())
            detections.append(Detection(box, align(pixels, points[2:])))
        return sorted(detections, key=lambda detection: detection.box)


def align(pixels: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Crops by the similarity transform that best takes five landmarks to the template."""
    source, target = (points @ [1, 1j] for points in (landmarks, TEMPLATE))
    turn = np.vdot(source - source.mean(), target) / (5 * source.var())  # rotation and scale
    shift = target.mean() - turn * source.mean()
    matrix = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
    # Warping samples single pixels, so a large face is cut out large and then averaged down.
    zoom = int(np.clip(np.ceil(0.75 / abs(turn)), 1, 16))
    matrix = zoom * matrix + [0, 0, (zoom - 1) / 2]
    return as_face(cv2.warpAffine(pixels, matrix, (zoom * FACE_SIZE, zoom * FACE_SIZE)))


def _shrink(pixels: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Never enlarges. Also gives the exact scale in x and y."""
    size = np.array(pixels.shape[1::-1])
    smaller = np.rint(size * min(factor, 1)).clip(1).astype(int)
    return cv2.resize(pixels, smaller.tolist(), interpolation=cv2.INTER_AREA), smaller / size
