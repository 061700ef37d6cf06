"""Several hosts as one run. With a single host, each function here is a plain call."""

import pickle
import socket
from collections import Counter
from collections.abc import Callable

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from twoaspect_jax.errors import UserError


def is_leader() -> bool:
    """Host 0, as the launcher counts, alone writes the workdir.

    On a pod, jax.process_index() counts in another order, which can change at a restart.
    """
    return global_state.process_id == 0


def name() -> str:
    return f"host {global_state.process_id} ({socket.gethostname()})"


def check_equal_devices() -> None:
    counts = sorted(Counter(device.process_index for device in jax.devices()).values())
    if counts[0] != counts[-1]:
        raise UserError(
            f"The hosts have from {counts[0]} to {counts[-1]} devices; give each the same number."
        )


def local_indices(count: int) -> np.ndarray:
    """This host's shard of range(count)."""
    return np.array_split(np.arange(count), jax.process_count())[jax.process_index()]


def map_shards(work: Callable[[np.ndarray], np.ndarray], items: np.ndarray) -> np.ndarray:
    """work(items), of which each host does its shard. Every host gets every row."""
    if jax.process_count() == 1:
        return work(items)
    local = local_indices(len(items))
    shard = work(items[local])
    whole = np.zeros((len(items), *shard.shape[1:]), shard.dtype)
    whole[local] = shard
    return multihost_utils.process_allgather(whole).sum(axis=0)


def check_equal_data(data_digest: str) -> None:
    others = [host for host, found in gather(data_digest).items() if found != data_digest]
    if others:
        raise UserError(
            f"The rows or labels in data.root differ between {name()} and {others[0]}; "
            "give every host the same copy."
        )


def on_any_host(*flags: bool) -> list[bool]:
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def from_leader[Result](work: Callable[[], Result]) -> Result:
    """Runs on the leader; every host gets its result, or its error."""
    if jax.process_count() == 1:
        return work()
    words = _pack(_attempt(work) if is_leader() else None)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(words)), is_leader()))
    words = multihost_utils.broadcast_one_to_all(np.resize(words, size), is_leader())
    result = pickle.loads(words.tobytes())
    if isinstance(result, UserError):
        raise result
    return result


def together[Result](work: Callable[[], Result]) -> Result:
    """Runs on every host, and one host's error stops all: it must not leave the others waiting."""
    if jax.process_count() == 1:
        return work()
    result = _attempt(work)
    for host, error in gather(result if isinstance(result, UserError) else None).items():
        if error:
            raise UserError(f"On {host}: {error}")
    assert not isinstance(result, UserError)
    return result


def gather[Result](value: Result) -> dict[str, Result]:
    """A small value from each host, by the host's name. The leader's comes first."""
    if jax.process_count() == 1:
        return {name(): value}
    words = _pack((global_state.process_id, name(), value))
    size = multihost_utils.process_allgather(np.int32(len(words))).max()
    rows = multihost_utils.process_allgather(np.resize(words, size))
    return {host: found for _, host, found in sorted(pickle.loads(row.tobytes()) for row in rows)}


def _attempt[Result](work: Callable[[], Result]) -> Result | UserError:
    try:
        return work()
    except (UserError, OSError) as error:
        return UserError(str(error))


def _pack(value: object) -> np.ndarray:
    """As words that devices can exchange. Unpickling ignores whatever follows them."""
    message = pickle.dumps(value)
    return np.frombuffer(message + bytes(-len(message) % 4), np.uint32)
