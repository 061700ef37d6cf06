"""YuNet, the face detector of Wu, Peng and Yu (2023), through OpenCV."""

from pathlib import Path

import cv2
import numpy as np

from twoaspect_jax.errors import UserError
from twoaspect_jax.weights import hub

REPOSITORY, FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
LEAST_SCORE = 0.3
SHAPES_KEPT = 4


def default_detector() -> Path:
    return hub.download(REPOSITORY, FILE, "give a local copy with --detector", sha256=SHA256)


class YuNet:
    """It finds faces of about 20 to 300 px."""

    def __init__(self, path: Path | None = None):
        path = path or default_detector()
        self._weights = np.fromfile(path, np.uint8)
        # One for each shape of picture, since OpenCV plans its memory anew when the shape changes.
        self._networks: dict[tuple[int, ...], cv2.FaceDetectorYN] = {}
        # OpenCV 5 warns of an option that its own detector sets.
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
        try:
            self._network((32, 32))
        except cv2.error:
            raise UserError(f"{path} is not a YuNet model; give {FILE}.") from None

    def __call__(self, pixels: np.ndarray) -> list[tuple[float, np.ndarray]]:
        """Each face's score, and as x + iy its box's centre, its box's size and five landmarks."""
        network = self._network(pixels.shape[1::-1])
        _, faces = network.detect(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        found = []
        for face in [] if faces is None else faces.astype(float):
            points = face[:14].view(complex)
            points[0] += points[1] / 2
            found.append((float(face[14]), points))
        return found

    def _network(self, size: tuple[int, ...]) -> cv2.FaceDetectorYN:
        network = self._networks.pop(size, None)
        if network is None:
            no_config = np.empty(0, np.uint8)
            network = cv2.FaceDetectorYN.create("onnx", self._weights, no_config, size, LEAST_SCORE)
        self._networks[size] = network
        if len(self._networks) > SHAPES_KEPT:
            del self._networks[next(iter(self._networks))]
        return network
