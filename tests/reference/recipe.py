"""Seeded weights and inputs behind expected.npz. Needs only NumPy."""

import json
import zlib
from pathlib import Path

import numpy as np


def _stream(name: str, seed: int) -> np.random.RandomState:
    # RandomState's sequence is frozen across NumPy releases; Generator's is not.
    return np.random.RandomState(zlib.crc32(f"{seed}/{name}".encode()))


def _tensor(key: str, shape: list[int], seed: int) -> np.ndarray:
    stream = _stream(key, seed)
    if key.startswith(("temporal_u.", "backward_temporal_u.")):
        return stream.uniform(0.5, 5.0, shape)
    if key.endswith("running_var") or (key.endswith(".weight") and len(shape) == 1):
        return stream.uniform(0.5, 1.5, shape)
    if key.endswith("_q") or key.startswith("init_state."):
        return stream.standard_normal(shape)
    if len(shape) == 1:
        return 0.1 * stream.standard_normal(shape)
    gain = 0.25 if key == "emotion_classifiers.VA.weight" else 1.4
    return gain * stream.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))


def head_weights(seed: int = 0, layout: str = "layout.json") -> dict[str, np.ndarray]:
    """Every tensor after the backbone, in PyTorch's axis order."""
    shapes = json.loads(Path(__file__).with_name(layout).read_text())
    return {key: np.asarray(_tensor(key, shape, seed), np.float32) for key, shape in shapes.items()}


def feature_maps(count: int = 6, seed: int = 0) -> np.ndarray:
    """Stand-in backbone outputs, float32 [count, 12, 12, 768]."""
    stream = _stream("feature_maps", seed)
    channel_gain = stream.uniform(0, 1, (count, 1, 1, 768)) ** 2
    noise = np.maximum(stream.standard_normal((count, 12, 12, 768)), 0)
    return (channel_gain * noise).astype(np.float32)


def frames(count: int = 6, seed: int = 0) -> np.ndarray:
    """Smooth colour patterns, uint8 RGB [count, 112, 112, 3]."""
    stream = _stream("frames", seed)
    y, x = np.mgrid[:112, :112][..., None] / 112
    images = []
    for _ in range(count):
        waves = stream.uniform(-1, 1, (5, 3, 3)) * stream.uniform(5, 60)
        image = sum(np.sin(a * x + b * y + c * x * y) for a, b, c in waves)
        images.append(127.5 + 127.5 * np.tanh(image))
    return np.rint(images).astype(np.uint8)
