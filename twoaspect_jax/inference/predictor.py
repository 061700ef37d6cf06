"""The one predictor behind validation and every command.

Faces to logits is heavy, has no state and runs in batches of one shape. Logits to outputs is tiny
and runs along time. Logits are [frames, models, 22]: each model of an ensemble smooths its own.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from twoaspect_jax.devices import choose_precision, explain_out_of_memory, shardings
from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import AU, EXPRESSION, LABEL_NAMES, OUTPUT_LABELS, OUTPUTS, VA
from twoaspect_jax.model.layers import fold_batch_norm
from twoaspect_jax.model.network import TwoAspect, Weights, assemble
from twoaspect_jax.model.preprocessing import preprocess
from twoaspect_jax.model.smoothing import reversed_timeline
from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.prefetch import prefetch
from twoaspect_jax.weights.saved import SavedModel

CPU_BATCH = 4  # frames a device: a CPU is fastest while its cache holds them
ACCELERATOR_BATCH = 256
SMOOTHING_CHUNK = 256  # one compiled length serves every video


class NotFinite(UserError):
    pass


class Predictor:
    def __init__(
        self,
        models: Sequence[SavedModel],
        batch_size: int = 0,
        mirror: bool | None = None,
        precision: str | None = None,
    ):
        """`batch_size` 0 suits the device. None leaves `mirror` or `precision` to each model."""
        devices = jax.local_devices()
        self.batch_size = choose_batch_size(batch_size, devices)
        self.models = list(models)
        self.untrained = [n for n in LABEL_NAMES if all(n not in m.trained for m in models)]
        self._shares = output_shares(models)
        self.two_way = any(model.spec.smoothing == "bts" for model in models)
        self._mirror = [model.mirror if mirror is None else mirror for model in models]
        self.dtypes = [choose_precision(precision or m.precision, devices[0]) for m in models]
        copied, self._by_frame = shardings(devices)
        self._networks = []
        for model, dtype in zip(models, self.dtypes, strict=True):
            weights = jax.device_put(model.weights, copied)
            network = for_inference(model.spec, weights, dtype, devices[0].platform)
            # Flattened once: walking the modules at every call would cost milliseconds.
            self._networks.append(jax.tree.flatten(network))

    def with_batch_size(self, batch_size: int) -> "Predictor":
        """Shares the weights on the devices."""
        other = copy.copy(self)
        other.batch_size = choose_batch_size(batch_size, jax.local_devices())
        return other

    def logits(self, faces: np.ndarray) -> np.ndarray:
        """From any number of uint8 [112, 112, 3] faces."""
        logits = np.empty((len(faces), len(self.models), OUTPUTS), np.float32)
        with explain_out_of_memory("lower --batch-size, or eval.batch_size in training"):
            for first in range(0, len(faces), self.batch_size):
                part = slice(first, first + self.batch_size)
                batch = self._on_devices(faces[part])
                for member, (leaves, structure) in enumerate(self._networks):
                    dtype, mirror = self.dtypes[member], self._mirror[member]
                    found = batch_logits(structure, leaves, batch, dtype, mirror)
                    logits[part, member] = np.asarray(found)[: len(faces[part])]
        return logits

    def stream_logits(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Two batches at once: one fills the gaps in the other's use of the cores or the device."""
        return prefetch(self.logits, batches, threads=2)

    def stages(self, faces: np.ndarray) -> dict[str, Any]:
        """The first model's attention maps, perspectives and other stages, for up to one batch."""
        leaves, structure = self._networks[0]
        found = _stages(structure, leaves, self._on_devices(faces), self.dtypes[0])
        return jax.tree.map(lambda stage: np.asarray(stage)[: len(faces)], found)

    def _on_devices(self, faces: np.ndarray) -> Array:
        return jax.device_put(_padded(faces, self.batch_size), self._by_frame)

    def smooth_one_way(
        self,
        logits: np.ndarray,
        gaps: np.ndarray,
        starts: np.ndarray,
        state: np.ndarray | None = None,
        backward: bool = False,
    ) -> np.ndarray:
        """The result's last row is the `state` from which a later call goes on."""
        smoothed = np.empty_like(logits)
        columns = gaps.astype(np.float32), starts
        for member, (leaves, structure) in enumerate(self._networks):
            last = np.zeros(OUTPUTS, np.float32) if state is None else state[member]
            for first in range(0, len(logits), SMOOTHING_CHUNK):
                part = slice(first, first + SMOOTHING_CHUNK)
                chunk = [_padded(x[part], SMOOTHING_CHUNK) for x in (logits[:, member], *columns)]
                result = np.asarray(_smooth(structure, leaves, *chunk, last, backward))
                smoothed[part, member], last = result[: len(logits[part])], result[-1]
        return smoothed

    def smooth(self, logits: np.ndarray, gaps: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Smooths whole videos that lie end to end, both ways with the models that do."""
        smoothed = self.smooth_one_way(logits, gaps, starts)
        if self.two_way:
            timeline = reversed_timeline(gaps, starts)
            backward = self.smooth_one_way(logits[::-1], *timeline, backward=True)[::-1]
            both = [model.spec.smoothing == "bts" for model in self.models]
            smoothed[:, both] = (smoothed[:, both] + backward[:, both]) / 2
        alone = starts & np.append(starts[1:], True)  # a video of one frame is a photo
        smoothed[alone] = logits[alone]
        return smoothed

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        """[frames, 22]: valence, arousal and probabilities; NaN where no model was trained.

        Every result passes through here.
        """
        if not np.isfinite(logits).all():
            raise NotFinite(
                "The model's outputs are not finite. If it runs in float16, give --precision "
                "float32; otherwise its weights are damaged, or its training diverged."
            )
        return (to_outputs(logits, np) * self._shares).sum(axis=1)

    def au_limits(self, videos: np.ndarray | None = None) -> np.ndarray:
        """The mean thresholds: [rows, 12] for a data set's videos, or [12] for new faces."""
        thresholds = [model.thresholds for model in self.models]
        limits = [np.array(t.au) if videos is None else t.for_videos(videos) for t in thresholds]
        return (np.stack(limits, axis=-2) * self._shares[:, AU]).sum(axis=-2)


def output_shares(models: Sequence[SavedModel]) -> np.ndarray:
    """[models, 22]: those trained for an output share it equally. NaN where none was."""
    trained = np.array([np.isin(OUTPUT_LABELS, model.trained) for model in models])
    return (trained / np.where(trained.any(axis=0), trained.sum(axis=0), np.nan)).astype(np.float32)


def to_outputs(logits: Any, xp: Any = jnp) -> Any:
    """Clips valence and arousal, and turns the rest into probabilities, with NumPy or JAX."""
    odds = xp.exp(logits[..., EXPRESSION] - logits[..., EXPRESSION].max(axis=-1, keepdims=True))
    expressions, aus = (
        odds / odds.sum(axis=-1, keepdims=True),
        (1 + xp.tanh(logits[..., AU] / 2)) / 2,
    )
    return xp.concatenate([xp.clip(logits[..., VA], -1, 1), expressions, aus], axis=-1)


def face_logits(model: TwoAspect, faces: Array, dtype: Any, mirror: bool) -> Array:
    images = preprocess(faces, model.spec).astype(dtype)
    if not mirror:
        return model(images)["logits"]
    pairs = jnp.stack([images, images[:, :, ::-1]], axis=1)  # side by side, so on one device
    return (
        model(pairs.reshape(-1, *images.shape[1:]))["logits"].reshape(-1, 2, OUTPUTS).mean(axis=1)
    )


@partial(jax.jit, static_argnums=(0, 2, 3))
def for_inference(spec: ModelSpec, weights: Weights, dtype: Any, platform: str) -> TwoAspect:
    model = assemble(spec, weights)
    # Winograd's tiles pay only on a CPU, and magnify rounding too much for half precision.
    fold_batch_norm(model, tiled=platform == "cpu" and dtype == jnp.float32)
    return model


@partial(jax.jit, static_argnums=(0, 3, 4))
def batch_logits(
    structure: Any, leaves: list[Array], faces: Array, dtype: Any, mirror: bool
) -> Array:
    return face_logits(jax.tree.unflatten(structure, leaves), faces, dtype, mirror)


@partial(jax.jit, static_argnums=(0, 3))
def _stages(structure: Any, leaves: list[Array], faces: Array, dtype: Any) -> dict[str, Any]:
    model = jax.tree.unflatten(structure, leaves)
    return model(preprocess(faces, model.spec).astype(dtype))


@partial(jax.jit, static_argnums=(0, 6))
def _smooth(structure: Any, leaves: list[Array], *arguments: Any) -> Array:
    return jax.tree.unflatten(structure, leaves).smooth_one_way(*arguments)


def choose_batch_size(asked: int, devices: Sequence[Any]) -> int:
    """Rounded up, so that every device gets as many frames. 0 gives what suits the devices."""
    if not asked:
        return len(devices) * (CPU_BATCH if devices[0].platform == "cpu" else ACCELERATOR_BATCH)
    return asked + -asked % len(devices)


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    missing = length - len(rows)
    return np.pad(rows, [(0, missing)] + [(0, 0)] * (rows.ndim - 1)) if missing else rows
