"""Joins this process to the others of a run. hosts.py has what they then do together."""

import math
import os
import re
from collections.abc import Mapping

import jax

from twoaspect_jax.errors import UserError

LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[::1\]):\d+")
ALL_VISIBLE: list[int] = []  # to JAX, None would mean one GPU a task


def connect(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Without a coordinator's address, JAX reads Slurm's, Open MPI's or the TPU pod's settings."""
    # Its handler would swallow SIGTERM. The loop has its own, and before that the signal must kill.
    jax.config.update("jax_enable_preemption_service", False)
    # XLA shares GPU autotuning among the hosts, and only host 0 writes this cache. A host that
    # found a program there would leave the others waiting for its share.
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        if coordinator is None:
            jax.distributed.initialize(local_device_ids=gpus_of_task(os.environ))
        else:
            jax.distributed.initialize(
                coordinator,
                hosts,
                host,
                cluster_detection_method="deactivate",
                coordinator_bind_address=bind_address(coordinator),
            )
    except ValueError as error:
        raise UserError(
            f"The hosts cannot connect: {error}\nUse --distributed under Slurm or on a TPU pod, "
            "and --coordinator, --hosts and --host anywhere else."
        ) from None


def bind_address(coordinator: str) -> str | None:
    """None is every interface: on its own host, a name may mean loopback, or a router's address."""
    if not re.fullmatch(r".+:\d+", coordinator):
        raise UserError(f"--coordinator={coordinator} lacks a port; give ADDRESS:PORT.")
    return coordinator if LOOPBACK.fullmatch(coordinator) else None


def gpus_of_task(environment: Mapping[str, str]) -> list[int] | None:
    """This task's equal share of its node's GPUs. None leaves the choice to JAX."""
    place = _place_on_node(environment)
    if place is None or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    task, tasks = place
    visible = len(re.findall(r"[^,]+", environment.get("CUDA_VISIBLE_DEVICES", "")))
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", visible))
    task_resources = environment.get("SLURM_TRES_PER_TASK", "")
    per_task = "SLURM_GPUS_PER_TASK" in environment or "gpu" in task_resources
    if tasks == 1 or per_task or 0 < visible < max(on_node, tasks):  # it sees only its own
        return ALL_VISIBLE
    if not on_node:
        return None
    share, spare = divmod(on_node, tasks)
    if spare or task >= tasks:
        raise UserError(
            f"This node's {on_node} GPUs cannot be shared equally among its tasks; launch one task "
            "a node, or one a GPU."
        )
    return list(range(task * share, (task + 1) * share))


def _place_on_node(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """This task's number on its node, and how many tasks a node has."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        task, tasks = (environment[f"OMPI_COMM_WORLD_LOCAL_{name}"] for name in ("RANK", "SIZE"))
        return int(task), int(tasks)
    nodes = environment.get("SLURM_STEP_NUM_NODES") or environment.get("SLURM_NNODES")
    if nodes and "SLURM_LOCALID" in environment and "SLURM_NTASKS" in environment:
        tasks_a_node = math.ceil(int(environment["SLURM_NTASKS"]) / int(nodes))
        return int(environment["SLURM_LOCALID"]), tasks_a_node
    return None
