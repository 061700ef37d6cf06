"""Several hosts as one run. With a single host, each function here is a plain call."""

import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from twoaspect_jax.errors import UserError

Result = TypeVar("Result")


def connect(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Without a coordinator's address, JAX reads Slurm's or the TPU pod's settings."""
    if coordinator is None:
        jax.distributed.initialize()
    else:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )


def is_leader() -> bool:
    """The leader alone reads and writes the workdir."""
    return jax.process_index() == 0


def my_share(count: int) -> np.ndarray:
    return np.array_split(np.arange(count), jax.process_count())[jax.process_index()]


def join_shares(share: np.ndarray, count: int) -> np.ndarray:
    """Every host's rows for my_share(count), in order, on every host."""
    if jax.process_count() == 1:
        return share
    whole = np.zeros((count, *share.shape[1:]), share.dtype)
    whole[my_share(count)] = share
    return multihost_utils.process_allgather(whole).sum(axis=0)


def on_any_host(*flags: bool) -> list[bool]:
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def from_leader(work: Callable[[], Result]) -> Result:
    """Runs on the leader; every host gets its result, or its error."""
    if jax.process_count() == 1:
        return work()
    message = b""
    if is_leader():
        try:
            message = pickle.dumps(work())
        except (UserError, OSError) as error:
            message = pickle.dumps(UserError(str(error)))
    words = np.frombuffer(message + bytes(-len(message) % 4), np.uint32)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(words))))
    words = multihost_utils.broadcast_one_to_all(
        words if is_leader() else np.zeros(size, np.uint32)
    )
    result = pickle.loads(words.tobytes())
    if isinstance(result, UserError):
        raise result
    return result
