"""GPUs as XLA's compiler needs to know them, from NVIDIA's published figures."""

from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from jax.experimental import topologies

from twoaspect_jax.errors import UserError


@dataclass(frozen=True)
class GPU:
    name: str
    compute_capability: tuple[int, int]
    memory: int  # bytes that a program can have
    bandwidth: int  # bytes a second
    l2_cache: int
    cores: int  # streaming multiprocessors
    clock_ghz: float
    fpus_per_core: int
    threads_per_core: int
    shared_memory_per_core: int
    shared_memory_per_block: int  # for a kernel that asks for more than 48 KB


GPUS = {
    "h100": GPU(
        name="NVIDIA H100 80GB HBM3",
        compute_capability=(9, 0),
        memory=84_929_347_584,
        bandwidth=3_352_320_000_000,
        l2_cache=50 * 2**20,
        cores=132,
        clock_ghz=1.98,
        fpus_per_core=128,
        threads_per_core=2048,
        shared_memory_per_core=233_472,
        shared_memory_per_block=232_448,
    ),
    "t4": GPU(
        name="Tesla T4",
        compute_capability=(7, 5),
        memory=15_000_000_000,
        bandwidth=320_000_000_000,
        l2_cache=4 * 2**20,
        cores=40,
        clock_ghz=1.59,
        fpus_per_core=64,
        threads_per_core=1024,
        shared_memory_per_core=65_536,
        shared_memory_per_block=65_536,
    ),
}

# XLA's GpuTargetConfigProto, as text.
TARGET = """
gpu_device_info {{
  cuda_compute_capability {{
    major: {gpu.compute_capability[0]} minor: {gpu.compute_capability[1]}
  }}
  core_count: {gpu.cores}
  fpus_per_core: {gpu.fpus_per_core}
  clock_rate_ghz: {gpu.clock_ghz}
  device_memory_size: {gpu.memory}
  memory_bandwidth: {gpu.bandwidth}
  l2_cache_size: {gpu.l2_cache}
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: {gpu.threads_per_core}
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {gpu.shared_memory_per_block}
  shared_memory_per_core: {gpu.shared_memory_per_core}
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
platform_name: "CUDA"
dnn_version_info {{ major: {cudnn[0]} minor: {cudnn[1]} }}
runtime_version {{ major: {cuda} minor: 0 }}
device_description_str: "{gpu.name}"
"""


def absent_devices(gpu: GPU, count: int) -> list[Any]:
    """Devices of one host that JAX can compile for, with the CUDA libraries that are installed."""
    cuda = next((v for v in (13, 12) if find_spec(f"jax_cuda{v}_plugin")), None)
    if cuda is None:
        raise UserError("Compiling for a GPU needs the `cuda` extra; install it and try again.")
    cudnn = metadata.version(f"nvidia-cudnn-cu{cuda}").split(".")
    target = TARGET.format(gpu=gpu, cuda=cuda, cudnn=cudnn)
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    ).devices
