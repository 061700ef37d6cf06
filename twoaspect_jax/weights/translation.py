"""Strict translation of a PyTorch state dict into a model's weights."""

import math
import re

import numpy as np
from flax import nnx

from twoaspect_jax.model.assembly import Weights, path_name, weights_of
from twoaspect_jax.model.backbones.registry import Keys
from twoaspect_jax.weights.state_dict import Tensors

PYTORCH_NAMES = {  # of the arrays in Flax's layers
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


class Translation:
    """Moves tensors into `weights`, and notes each that is missing, misshapen or left over."""

    def __init__(self, tensors: Tensors, model: nnx.Module):
        learnt = weights_of(model, (nnx.Param, nnx.BatchStat))
        self.shapes = {name: array.shape for name, array in learnt.items()}
        self.weights: Weights = {}
        self.found = 0  # tensors that had the right name
        self._layers = {path_name(path): layer for path, layer in nnx.iter_modules(model)}
        self._left = dict(tensors)
        self._keys_in_file: dict[str, str] = {}  # of renamed tensors
        self._problems: list[str] = []
        self.drop(r"num_batches_tracked$")

    @property
    def problems(self) -> list[str]:
        unknown = [f"{self._in_file(key)} is unknown" for key in self._left]
        return list(dict.fromkeys(self._problems + unknown))  # a split tensor's parts say the same

    def rename(self, key_map: Keys) -> None:
        """By a backbone's entry."""
        tensors, self._left = self._left, {}
        for original, whole in tensors.items():
            for key, tensor in _renamed(original, whole, key_map):
                if key in self._left:
                    self._problems.append(f"{self._in_file(key)} and {original} both become {key}")
                else:
                    self._left[key], self._keys_in_file[key] = tensor, original

    def drop(self, pattern: str) -> None:
        self._left = {key: t for key, t in self._left.items() if not re.search(pattern, key)}

    def module(self, ours: str, theirs: str) -> None:
        """Every array in a layer or a module, whose parts PyTorch calls by the same names."""
        for name in self.shapes:
            if not name.startswith(f"{ours}/"):
                continue
            owner, _, array = name.rpartition("/")
            layer, path = self._layers.get(owner), owner.removeprefix(ours).split("/")
            stock = type(layer).__module__.startswith("flax.")
            in_pytorch = PYTORCH_NAMES.get(array, array) if stock else array
            key = ".".join(filter(None, [theirs, *path, in_pytorch]))
            if array == "kernel" and isinstance(layer, nnx.Conv):
                self._convolution(name, key)
            elif isinstance(layer, nnx.Linear | nnx.LinearGeneral):
                self._linear(name, key, layer)
            else:
                self.copy(name, key)

    def copy(self, ours: str, theirs: str) -> None:
        """The tensor may have further axes of size 1 in front."""
        shape = self.shapes[ours]
        ones = [1] * (np.ndim(self._left.get(theirs, 0)) - len(shape))
        self.put(ours, self.take(theirs, *ones, *shape))

    def put(self, ours: str, array: np.ndarray) -> None:
        self.weights[ours] = array.reshape(self.shapes[ours])

    def take(self, key: str, *shape: int) -> np.ndarray:
        tensor, name = self._left.pop(key, None), self._in_file(key)
        self.found += tensor is not None
        if tensor is None:
            self._problems.append(f"{name} is missing")
        elif tensor.shape != shape:
            self._problems.append(f"{name} has shape {list(tensor.shape)}, not {list(shape)}")
        elif not np.isfinite(tensor).all():
            self._problems.append(f"{name} holds NaN or infinity")
        else:
            return np.asarray(tensor, np.float32)
        return np.zeros(shape, np.float32)

    def _convolution(self, ours: str, theirs: str) -> None:
        *size, inputs, outputs = self.shapes[ours]
        kernel = self.take(theirs, outputs, inputs, *size)
        self.weights[ours] = np.moveaxis(kernel, (0, 1), (-1, -2))

    def _linear(self, ours: str, theirs: str, layer: nnx.Linear | nnx.LinearGeneral) -> None:
        """PyTorch keeps attention's heads in one axis, and may write the layer as a convolution."""
        inputs, outputs = int(np.prod(layer.in_features)), int(np.prod(layer.out_features))
        if ours.endswith("/bias"):
            self.put(ours, self.take(theirs, outputs))
            return
        fan_in = np.shape(self._left.get(theirs, 0))[1:]
        kernel = self.take(theirs, outputs, *(fan_in if math.prod(fan_in) == inputs else [inputs]))
        self.put(ours, kernel.reshape(outputs, inputs).T)

    def _in_file(self, key: str) -> str:
        return self._keys_in_file.get(key, key)


def _renamed(key: str, tensor: np.ndarray, key_map: Keys) -> list[tuple[str, np.ndarray]]:
    rules = list(key_map.items())
    for index, (pattern, replacement) in enumerate(rules):
        if not re.search(pattern, key):
            continue
        if replacement is None:
            return []
        if isinstance(replacement, str):
            key = re.sub(pattern, replacement, key)
            continue
        keys = [re.sub(pattern, name, key) for name in replacement]
        parts = zip(keys, np.array_split(np.atleast_1d(tensor), len(keys)), strict=True)
        return [named for part in parts for named in _renamed(*part, dict(rules[index + 1 :]))]
    return [(key, tensor)]
