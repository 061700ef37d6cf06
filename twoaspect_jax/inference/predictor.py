"""The one predictor behind validation and every command."""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twoaspect_jax.devices import choose_precision, explain_out_of_memory, shardings
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference import programs
from twoaspect_jax.labels import FACE_SIZE, LabelSet
from twoaspect_jax.model.assembly import weights_of
from twoaspect_jax.model.network import Stages
from twoaspect_jax.model.smoothing import smooth_clips
from twoaspect_jax.prefetch import prefetch
from twoaspect_jax.weights.saved import SavedModel

# A CPU is fastest with as many frames as its cache holds, since it reads every weight once a batch.
CPU_PIXELS, CPU_BATCHES = 4 * 224 * 224, (4, 32)
ACCELERATOR_BATCH = 256
SMOOTHING_CHUNK = 256  # one compiled length serves every video


class NotFinite(UserError):
    pass


class Predictor:
    """One model, or an ensemble with the same labels, on this host's devices.

    Faces to logits is heavy, has no state and runs in batches of one shape. Logits to outputs is
    tiny and runs along time. Logits are [frames, models, outputs]: each model smooths its own.
    """

    def __init__(
        self,
        models: Sequence[SavedModel],
        batch_size: int = 0,
        mirror: bool | None = None,
        precision: str | None = None,
    ):
        """`batch_size` 0 suits the device. None leaves `mirror` or `precision` to each model."""
        devices = jax.local_devices()
        self._image_size = max(model.spec.image_size for model in models)
        self.batch_size = choose_batch_size(batch_size, devices, self._image_size)
        self.models = list(models)
        self.label_set = models[0].spec.label_set
        if any(model.spec.label_set != self.label_set for model in models):
            raise UserError("These models have different labels, so they cannot be averaged.")
        if any(model.crop != models[0].crop for model in models):
            raise UserError("These models take different crops, so they cannot be averaged.")
        self._options, self._opens_videos = (batch_size, mirror, precision), True
        trained = {label for model in models for label in model.trained}
        self.untrained = [label for label in self.label_set.label_names if label not in trained]
        self.two_way = any(model.spec.smoothing == "bts" for model in models)
        self.dtypes = [choose_precision(precision or m.precision, devices[0]) for m in models]
        self._mirror = [model.mirror if mirror is None else mirror for model in models]
        self._ensemble_weights = ensemble_weights(models)
        self.thresholds = self._mean_over_models([np.array(m.thresholds.au) for m in models])

        replicated, self._sharded = shardings(devices)
        self._networks = []
        for model, dtype in zip(models, self.dtypes, strict=True):
            weights = jax.device_put(model.weights, replicated)
            network = programs.for_inference(model.spec, weights, dtype, devices[0])
            leaves, structure = jax.tree.flatten(network)
            self._networks.append((structure, leaves))

    def with_batch_size(self, batch_size: int) -> "Predictor":
        """Shares the weights on the devices."""
        other = copy.copy(self)
        other.batch_size = choose_batch_size(batch_size, jax.local_devices(), self._image_size)
        return other

    def without_initial_state(self) -> "Predictor":
        """Each video opens with its own first frame."""
        other = copy.copy(self)
        other._opens_videos = False
        return other

    def by_the_clock(self) -> "Predictor":
        """Smooths by the time between frames, so that leaving frames out adds no lag."""
        timed = [model.by_the_clock() for model in self.models]
        if all(map(operator.is_, timed, self.models)):
            return self
        other = Predictor(timed, *self._options)
        other._opens_videos = self._opens_videos
        return other

    def stages(self, faces: np.ndarray, names: Sequence[str], member: int = 0) -> Stages:
        """One model's, for any number of uint8 [112, 112, 3] faces, or of their views' maps."""
        program = partial(programs.batch_stages, *self._networks[member])
        return self._in_batches(lambda x: program(x, tuple(names), self._mirror[member]), faces)

    def feature_maps(self, faces: np.ndarray) -> np.ndarray:
        """The first model's, in its precision."""
        return self._in_batches(partial(programs.batch_maps, *self._networks[0]), faces)

    def trace_backbone(self) -> tuple[jax.stages.Lowered, list[jax.Array]]:
        """All that decides `feature_maps`: the program for one face, and the weights it reads."""
        structure, leaves = self._networks[0]
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        face = jax.ShapeDtypeStruct((1, FACE_SIZE, FACE_SIZE, 3), np.uint8)
        backbone = jax.tree.unflatten(structure, leaves).backbone
        return programs.batch_maps.lower(structure, shapes, face), list(
            weights_of(backbone).values()
        )

    def _in_batches(self, program: Callable[[jax.Array], Any], inputs: np.ndarray) -> Any:
        batches = []
        with explain_out_of_memory("lower --batch-size, or eval.batch_size in training"):
            for first in range(0, max(len(inputs), 1), self.batch_size):
                batch = _padded(inputs[first : first + self.batch_size], self.batch_size)
                batches.append(jax.device_get(program(jax.device_put(batch, self._sharded))))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(inputs)], *batches)

    def logits(self, faces: np.ndarray) -> np.ndarray:
        logits = self.empty_logits(len(faces))
        for member in range(len(self.models)) if len(faces) else ():
            logits[:, member] = self.stages(faces, ["logits"], member)["logits"]
        return logits

    def empty_logits(self, frames: int) -> np.ndarray:
        return np.empty((frames, *self._ensemble_weights.shape), np.float32)

    def stream_logits(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Two batches at once: one fills the gaps in the other's use of the cores or the device."""
        return prefetch(self.logits, batches, threads=2)

    def smooth_one_way(
        self,
        logits: np.ndarray,
        gaps: np.ndarray,
        starts: np.ndarray,
        state: np.ndarray | None = None,
    ) -> np.ndarray:
        """Forward in time. The result's last row is the `state` from which a later call goes on."""
        smoothed = np.empty_like(logits)
        for member in range(len(self.models)):
            last = None if state is None else state[member]
            smoothed[:, member] = self._one_pass(member, logits[:, member], gaps, starts, last)
        return smoothed

    def smooth(self, logits: np.ndarray, gaps: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Smooths whole videos that lie end to end, both ways with the models that do."""
        smoothed = np.empty_like(logits)
        for member, model in enumerate(self.models):
            one_way, two_way = partial(self._one_pass, member), model.spec.smoothing == "bts"
            smoothed[:, member] = smooth_clips(one_way, logits[:, member], gaps, starts, two_way)
        alone = starts & np.append(starts[1:], True)  # a video of one frame is a photo
        smoothed[alone] = logits[alone]
        return smoothed

    def _one_pass(
        self,
        member: int,
        logits: np.ndarray,
        gaps: np.ndarray,
        starts: np.ndarray,
        state: np.ndarray | None = None,
        backward: bool = False,
    ) -> np.ndarray:
        smoothed = np.empty_like(logits)
        columns = logits, gaps.astype(np.float32), starts, starts & self._opens_videos
        state = np.zeros(logits.shape[1], np.float32) if state is None else state
        for first in range(0, len(logits), SMOOTHING_CHUNK):
            part = slice(first, first + SMOOTHING_CHUNK)
            chunk = [_padded(column[part], SMOOTHING_CHUNK) for column in columns]
            result = programs.smooth_one_way(*self._networks[member], *chunk, state, backward)
            smoothed[part] = np.asarray(result)[: len(logits[part])]
            state = smoothed[part][-1]
        return smoothed

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        """[frames, outputs]: valence, arousal and probabilities; NaN where no model was trained.

        Every result passes through here.
        """
        if not np.isfinite(logits).all():
            raise NotFinite(
                "The model's outputs are not finite. If it runs in float16, give --precision "
                "float32; otherwise its weights are damaged, or its training diverged."
            )
        return (to_outputs(logits, self.label_set, np) * self._ensemble_weights).sum(axis=1)

    def thresholds_for(self, videos: np.ndarray) -> np.ndarray:
        """[rows, AUs] for a data set's videos. New faces are judged by `thresholds`."""
        return self._mean_over_models([m.thresholds.for_videos(videos) for m in self.models])

    def _mean_over_models(self, by_au: list[np.ndarray]) -> np.ndarray:
        weights = self._ensemble_weights[:, self.label_set.output_slices["au"]]
        return (np.stack(by_au, axis=-2) * weights).sum(axis=-2)


def ensemble_weights(models: Sequence[SavedModel]) -> np.ndarray:
    """[models, outputs]: those trained for an output count equally. NaN where none was."""
    trained = np.array([np.isin(m.spec.label_set.output_labels, m.trained) for m in models])
    counts = np.where(trained.any(axis=0), trained.sum(axis=0), np.nan)
    return (trained / counts).astype(np.float32)


def to_outputs(logits: Any, label_set: LabelSet, xp: Any = jnp) -> Any:
    """Clips valence and arousal, and turns the rest into probabilities, with NumPy or JAX."""

    def softmax(x: Any) -> Any:
        odds = xp.exp(x - x.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def sigmoid(x: Any) -> Any:
        return (1 + xp.tanh(x / 2)) / 2

    activations = {"va": lambda x: xp.clip(x, -1, 1), "expression": softmax, "au": sigmoid}
    by_task = label_set.split_outputs(logits)
    return xp.concatenate([activations[task](x) for task, x in by_task.items()], axis=-1)


def choose_batch_size(asked: int, devices: Sequence[Any], image_size: int) -> int:
    """Rounded up, so that every device gets as many frames. 0 gives what suits the devices."""
    if not asked:
        on_cpu = int(np.clip(CPU_PIXELS // image_size**2, *CPU_BATCHES))
        return len(devices) * (on_cpu if devices[0].platform == "cpu" else ACCELERATOR_BATCH)
    return math.ceil(asked / len(devices)) * len(devices)


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    missing = length - len(rows)
    return np.pad(rows, [(0, missing)] + [(0, 0)] * (rows.ndim - 1)) if missing else rows
