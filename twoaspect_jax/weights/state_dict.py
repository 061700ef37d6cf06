"""Strict reading of a PyTorch state dict, layer by layer."""

import re
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets NumPy hold a file's bfloat16 tensors)
import numpy as np
import safetensors
import safetensors.numpy

from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.model.network import Weights

Tensors = dict[str, np.ndarray]


def read_state_dict(path: Path) -> Tensors:
    if not path.is_file():
        raise UserError(f"{path} is not a file; name a .safetensors, .pth or .ckpt file.")
    try:
        safe = path.suffix.lower() == ".safetensors"
        tensors = safetensors.numpy.load_file(path) if safe else _read_pickle(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}); fetch it again.") from None
    return {key.removeprefix("module."): value for key, value in tensors.items()}  # DataParallel's


def _read_pickle(path: Path) -> Tensors:
    try:
        import torch
    except ImportError:
        raise UserError(f"{path} needs PyTorch to open; install the `torch` extra.") from None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        tensors = content.get("state_dict", content)
        return {key: value.detach().float().numpy() for key, value in tensors.items()}
    except Exception as error:  # a bad pickle can raise anything
        cause = re.search(r"Unsupported global: GLOBAL \S+", str(error))
        raise UserError(
            f"{path} is damaged, or holds more than tensors "
            f"({cause[0] if cause else type(error).__name__}). "
            "It is only ever opened with weights_only=True; save its state dict alone."
        ) from None


class Translation:
    """Moves tensors into this package's weights, and notes each one that does not fit."""

    def __init__(self, tensors: Tensors, shapes: dict[str, tuple[int, ...]]):
        self.shapes = shapes
        self.weights: Weights = {}
        self._left = dict(tensors)
        self._problems: list[str] = []

    def has(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str, *shape: int) -> np.ndarray:
        tensor = self._left.pop(key, None)
        if tensor is None:
            self._problems.append(f"{key} is missing")
        elif tensor.shape != shape and not (shape == () and tensor.shape == (1,)):
            self._problems.append(f"{key} has shape {list(tensor.shape)}, not {list(shape)}")
        elif not np.isfinite(tensor).all():
            self._problems.append(f"{key} holds NaN or infinity")
        else:
            return np.asarray(tensor, np.float32).reshape(shape)
        return np.zeros(shape, np.float32)

    def copy(self, ours: str, theirs: str, leading_ones: int = 0) -> None:
        shape = self.shapes[ours]
        self.weights[ours] = self.take(theirs, *[1] * leading_ones, *shape).reshape(shape)

    def kernel(self, ours: str, theirs: str) -> None:
        rows, columns, inputs, outputs = self.shapes[ours]
        self.weights[ours] = self.take(theirs, outputs, inputs, rows, columns).transpose(2, 3, 1, 0)

    def linear(self, ours: str, theirs: str, shape: tuple[int, ...] | None = None) -> None:
        """`shape` is that of one output's weights, where PyTorch has a convolution."""
        inputs, outputs = self.shapes[f"{ours}/kernel"]
        kernel = self.take(f"{theirs}.weight", outputs, *shape or [inputs])
        self.put_linear(ours, kernel.reshape(outputs, inputs), self.take(f"{theirs}.bias", outputs))

    def put_linear(self, ours: str, kernel: np.ndarray, bias: np.ndarray) -> None:
        self.weights[f"{ours}/kernel"] = kernel.T
        if f"{ours}/bias" in self.shapes:  # attention's keys need none
            self.weights[f"{ours}/bias"] = bias

    def layer_norm(self, ours: str, theirs: str) -> None:
        self.copy(f"{ours}/scale", f"{theirs}.weight")
        self.copy(f"{ours}/bias", f"{theirs}.bias")

    def batch_norm(self, ours: str, pairs: list[tuple[str | None, str]]) -> None:
        """Joins norms end to end. Each is paired with the bias before it, which joins its mean."""
        width = self.shapes[f"{ours}/scale"][0] // len(pairs)
        names = {
            "scale": "weight",
            "bias": "bias",
            "mean": "running_mean",
            "variance": "running_var",
        }
        for our_name, name in names.items():
            parts = [self.take(f"{norm}.{name}", width) for _, norm in pairs]
            self.weights[f"{ours}/{our_name}"] = np.concatenate(parts)
        biases = [
            self.take(bias, width) if bias else np.zeros(width, np.float32) for bias, _ in pairs
        ]
        self.weights[f"{ours}/mean"] -= np.concatenate(biases)

    def drop(self, pattern: str) -> None:
        self._left = {
            key: value for key, value in self._left.items() if not re.search(pattern, key)
        }

    def finish(self, source: object) -> Weights:
        self.drop(r"num_batches_tracked$")
        if problems := self._problems + [f"{key} is unknown" for key in self._left]:
            raise UserError(f"{source} does not fit the model:\n{abridge(problems)}")
        return self.weights
