"""YuNet, the face detector of Wu, Peng and Yu (2023). ONNX Runtime runs it faster than OpenCV."""

from itertools import batched
from pathlib import Path

import cv2
import numpy as np

from twoaspect_jax.errors import UserError
from twoaspect_jax.onnx_runtime import open_session
from twoaspect_jax.weights import hub

REPOSITORY, FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
LEAST_SCORE = 0.3
MOST_OVERLAP = 0.3  # of two faces' boxes, as intersection over union
STRIDES = 8, 16, 32  # it looks for a face in each cell of three grids
OUTPUTS = [f"{kind}_{stride}" for stride in STRIDES for kind in ("cls", "obj", "bbox", "kps")]


def default_detector() -> Path:
    return hub.download(REPOSITORY, FILE, "give a local copy with --detector", sha256=SHA256)


class YuNet:
    """It finds faces of about 20 to 300 px."""

    def __init__(self, path: Path | None = None):
        import onnx

        path = path or default_detector()
        content = path.read_bytes()
        try:
            model = onnx.load_model_from_string(content)
            # The file fixes sizes, which its layers do not need.
            for tensor in (model.graph.input[0], *model.graph.output):
                tensor.type.tensor_type.ClearField("shape")
            model.graph.ClearField("value_info")
            self._session = open_session(model.SerializeToString())
            self(np.zeros((1, 1, 3), np.uint8))
        except Exception:  # Protobuf's and ONNX Runtime's have no common kind
            raise UserError(f"{path} is not a YuNet model; give {FILE}.") from None

    def __call__(self, pixels: np.ndarray) -> list[tuple[float, np.ndarray]]:
        """Each face's score, and as x + iy its box's centre, its box's size and five landmarks."""
        height, width = pixels.shape[:2]
        padded = cv2.copyMakeBorder(pixels, 0, -height % 32, 0, -width % 32, cv2.BORDER_CONSTANT)
        planes = np.array([cv2.split(padded)[::-1]], np.float32)  # blue comes first
        outputs = [output[0] for output in self._session.run(OUTPUTS, {"input": planes})]
        columns = planes.shape[-1]
        grids = zip(STRIDES, batched(outputs, 4, strict=True), strict=True)
        found = [_decode(stride, columns // stride, *grid) for stride, grid in grids]
        scores, points = map(np.concatenate, zip(*found, strict=True))
        corners = np.stack([points[:, 0] - points[:, 1] / 2, points[:, 1]], axis=1).view(float)
        kept = cv2.dnn.NMSBoxes(corners.tolist(), scores.tolist(), 0, MOST_OVERLAP)
        return [(float(scores[index]), points[index]) for index in kept]


def _decode(stride: int, columns: int, *grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scores and points of the cells that may hold a face."""
    classes, objects, boxes, landmarks = grid
    scores = np.sqrt(classes * objects)[:, 0]
    (cells,) = np.nonzero(scores > LEAST_SCORE)
    offsets = np.concatenate([boxes[cells], landmarks[cells]], axis=1, dtype=float)
    points = offsets.view(complex) + (cells % columns + 1j * (cells // columns))[:, None]
    points[:, 1:2] = np.exp(offsets[:, 2:4]).view(complex)
    return scores[cells], stride * points
