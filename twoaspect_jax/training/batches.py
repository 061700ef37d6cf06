"""Training batches, decoded ahead and already on the devices."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from twoaspect_jax.labels import FACE_SIZE, LabelSet
from twoaspect_jax.prefetch import prefetch
from twoaspect_jax.training import hosts

if TYPE_CHECKING:  # the train step needs no data library
    from twoaspect_jax.data.clips import ClipSampler
    from twoaspect_jax.data.dataset import PreparedSplit
    from twoaspect_jax.training.frozen import StoredFeatures


class Batch(NamedTuple):
    """Clips that lie end to end."""

    faces: Any  # uint8 [frames, 112, 112, 3]; an augmentation gets float32 in [0, 1]
    labels: Any  # float32 [frames, labels], NaN where missing
    gaps: Any  # float32 [frames]: frames since the row before
    starts: Any  # bool [frames]: where a clip begins
    opens: Any  # bool [frames]: where a video of several frames begins
    feature_maps: Any = None  # a frozen backbone's, in place of the faces

    @classmethod
    def abstract(cls, frames: int, label_set: LabelSet, maps: Any = None) -> "Batch":
        """Shapes alone, to compile for. `maps` has the shape and the dtype of one feature map."""
        flags = jax.ShapeDtypeStruct((frames,), bool)
        faces = jax.ShapeDtypeStruct((frames, FACE_SIZE, FACE_SIZE, 3), np.uint8)
        return cls(
            faces=None if maps else faces,
            labels=jax.ShapeDtypeStruct((frames, len(label_set.label_names)), np.float32),
            gaps=jax.ShapeDtypeStruct((frames,), np.float32),
            starts=flags,
            opens=flags,
            feature_maps=maps and jax.ShapeDtypeStruct((frames, *maps.shape), maps.dtype),
        )


def load_batches(
    split: "PreparedSplit",
    sampler: "ClipSampler",
    steps: range,
    sharding: Sharding,
    stored: "StoredFeatures | None" = None,
) -> Generator[Batch]:
    """Each host reads only its shard of the frames."""
    local = hosts.local_indices(sampler.batch_size)

    def load(step: int) -> Batch:
        rows, gaps, starts, opens = (column[local] for column in sampler.batch(step))
        labels = split.rows.labels[rows].astype(np.float32)
        faces, maps = (None, stored.for_step(step, local)) if stored else (split.faces(rows), None)
        shard = Batch(faces, labels, gaps, starts, opens, maps)
        return jax.make_array_from_process_local_data(sharding, shard)

    if stored and not stored.store.holds_all:  # the backbone's launches must stay in step order
        return (load(step) for step in steps)
    return prefetch(load, steps)
