"""What the devices at hand are good at, and how work is spread over them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from twoaspect_jax.errors import UserError
from twoaspect_jax.files import cache_folder
from twoaspect_jax.hardware import AMPERE, VOLTA, nvidia_generation
from twoaspect_jax.memory import host_memory
from twoaspect_jax.model.spec import PRECISIONS


def choose_precision(setting: str, device: Any) -> np.dtype:
    """The activations' type. Parameters, statistics, smoothing and the loss stay in float32."""
    if setting not in PRECISIONS:
        raise UserError(f"The precision is {setting!r}; use one of {', '.join(PRECISIONS)}.")
    if setting != "auto":
        return jnp.dtype(setting)
    if device.platform == "cpu":
        return jnp.dtype("float32")  # bf16 moves outputs by over 0.01, and convolves no faster
    if 0 < (generation := nvidia_generation(device)) < AMPERE:
        return jnp.dtype("float16" if generation == VOLTA else "float32")
    return jnp.dtype("bfloat16")


def compiler_options(device: Any) -> dict[str, Any]:
    """By default XLA may skip a rounding to half precision, and then stores float32 maps."""
    return {"xla_allow_excess_precision": False} if device.platform == "gpu" else {}


def shardings(devices: Sequence[Any]) -> tuple[NamedSharding, NamedSharding]:
    """One that replicates an array on every device, and one that shards it by frame."""
    # Host n loads the n-th part of a batch, so its devices must come n-th, or clips would be mixed.
    by_host = sorted(devices, key=lambda device: device.process_index)
    mesh = Mesh(np.array(by_host), ("frames",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("frames"))


def shapes_of(tree: Any, sharding: NamedSharding) -> Any:
    """Stand-ins for arrays, to compile for."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def use_compilation_cache() -> None:
    """Commands call this; importing the package changes none of JAX's settings."""
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def check_host_memory(compiled: Any) -> None:
    """A CPU program that needs too much would be killed by the system, with no word of why."""
    if not on_accelerator():
        needed = compiled.memory_analysis().temp_size_in_bytes * jax.local_device_count()
        if needed > host_memory():
            raise MemoryError


@contextmanager
def explain_out_of_memory(hint: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        signs = ("resource_exhausted", "out of memory")
        if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
            raise UserError(f"The device ran out of memory; {hint}.") from None
        raise
