"""Which of a frozen backbone's feature maps a run needs: for each step, and for validation."""

import logging

import numpy as np
from ml_collections import ConfigDict

from twoaspect_jax.data.clips import ClipSampler
from twoaspect_jax.data.dataset import PreparedSplit
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.training import hosts
from twoaspect_jax.training.feature_store import FeatureStore, map_ids
from twoaspect_jax.weights.saved import SavedModel

log = logging.getLogger(__name__)


class StoredFeatures:
    """A face has two maps, its own and its mirror image's, so that is all the augmentation."""

    def __init__(
        self,
        model: SavedModel,
        config: ConfigDict,
        training: PreparedSplit,
        validation: PreparedSplit,
        sampler: ClipSampler,
    ):
        self._config, self._sampler = config, sampler
        self._training, self._validation = training, validation
        predictor = Predictor([model], config.eval.batch_size, precision=config.train.precision)
        self.store = FeatureStore(predictor, show_progress=hosts.is_leader())
        # A config's own augmentation must see the faces.
        self.serves_training = not (config.train.augment and config.train.augmentation)

    def fill(self, steps: range) -> None:
        """Validation's maps come first, since each is read in every epoch."""
        config, everything = self._config, np.arange(len(self._validation.rows))
        needs = [(self._validation, _view_ids(self._validation, everything, config.eval.mirror))]
        if self.serves_training:
            everything = np.arange(len(self._training.rows))
            ids = _view_ids(self._training, everything, config.train.augment)
            if len(steps) * self._sampler.batch_size < ids.size:  # a short run sees only some
                ids = np.concatenate([self._step_ids(step) for step in steps])
            needs.append((self._training, ids))
            if config.train.augment:
                log.info("Training on stored features, which are augmented by mirroring alone.")
        self.store.fill(needs, config.train.store_gb * 1e9)

    def for_step(self, step: int, frames: np.ndarray) -> np.ndarray:
        return self.store.maps(self._training, self._step_ids(step)[frames])

    def for_validation(self, rows: np.ndarray) -> np.ndarray:
        ids = _view_ids(self._validation, rows, self._config.eval.mirror)
        return self.store.maps(self._validation, ids)

    def _step_ids(self, step: int) -> np.ndarray:
        rows, config = self._sampler.batch(step).rows, self._config
        draws = np.random.default_rng((config.seed, step, 1)).random(len(rows))
        return map_ids(self._training, rows, (draws < 0.5) & config.train.augment)


def _view_ids(split: PreparedSplit, rows: np.ndarray, mirror: bool) -> np.ndarray:
    """[rows, views]: of each face, and with `mirror` of its image too."""
    return map_ids(split, rows[:, None], np.arange(1 + mirror))
