"""Several hosts, as processes on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from support import HEADLESS, tiny_flags

from twoaspect_jax import devices
from twoaspect_jax.errors import UserError
from twoaspect_jax.training import cluster
from twoaspect_jax.weights.checkpoints import saved_steps
from twoaspect_jax.workdir import read_metrics

# As on a pod, the runtime numbers the hosts in another order than the launcher does.
POD_HOST = """
import jax
from jaxlib import xla_client
from twoaspect_jax.main import main

make = xla_client.make_cpu_client
xla_client.make_cpu_client = lambda node_id, **rest: make(node_id=1 - node_id, **rest)
main()
print("process index", jax.process_index())
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def disks(data, tmp_path):
    """A folder for each host, with its own copy of the data."""
    return [shutil.copytree(data, tmp_path / name / "data").parent for name in "ab"]


@pytest.fixture
def launch(tmp_path):
    """Starts a host in each folder, where its workdir is `run`."""
    hosts = []

    def start(disks, **changes):
        command = [sys.executable, "-c", POD_HOST, *tiny_flags("data", **changes), "--workdir=run"]
        command += [f"--coordinator={free_address()}", "--hosts=2"]
        cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        environment = os.environ | cpus | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        for number, disk in enumerate(disks):
            hosts.append(
                subprocess.Popen(
                    [*command, f"--host={number}"], cwd=disk, env=environment, **output
                )
            )
        return hosts[-2:]

    yield start
    for host in hosts:
        host.kill()


def finish(hosts, status):
    printed = [host.communicate(timeout=200)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [status, status], printed
    assert not any("Traceback" in text for text in printed)
    return printed


@pytest.mark.slow
def test_two_hosts_resume_one_hosts_run_and_match_it(workdir, disks, launch, tmp_path):
    run = shutil.copytree(workdir, disks[0] / "run")
    shutil.rmtree(run / "checkpoints" / "30")
    first, second = finish(launch(disks), 0)

    assert "process index 1" in first and "resuming after step 20" in first
    assert "on the own disk of host 0" in first
    assert '"score"' in first and '"score"' not in second and not (disks[1] / "run").exists()
    assert json.loads((run / "run.json").read_text())["launches"][-1]["hosts"] == 2
    assert saved_steps(run) == saved_steps(workdir)
    for two, one in zip(read_metrics(run), read_metrics(workdir), strict=True):
        name = "loss" if one["split"] == "train" else "score"
        assert two[name] == pytest.approx(one[name], abs=1e-3)
    assert not list(tmp_path.glob("compiled/*"))  # no host may find a program that another lacks


@pytest.mark.slow
def test_sigterm_on_one_host_saves_and_stops_all_and_another_leader_is_refused(disks, launch):
    hosts = launch(disks, **HEADLESS, train__epochs=1000)
    assert any("Compiled the train step" in line for line in hosts[0].stdout)
    hosts[1].terminate()
    finish(hosts, 130)
    (*_, step) = saved_steps(disks[0] / "run")

    for printed in finish(launch(disks[::-1], **HEADLESS, train__epochs=1000), 1):
        assert f"has run up to step {step}, but host 0" in printed


@pytest.mark.parametrize(("kept", "message"), [(0, "error: On host 1"), (100, "differ between")])
@pytest.mark.slow
def test_one_hosts_bad_data_stops_all(disks, launch, kept, message):
    labels = disks[1] / "data" / "training_set_annotations.txt"
    labels.write_text("\n".join(labels.read_text().splitlines()[:kept]))
    assert all(message in printed for printed in finish(launch(disks), 1))


def test_sigterm_before_the_loop_ends_the_process():
    program = f"""
import signal
from twoaspect_jax.training import cluster
cluster.connect({free_address()!r}, 1, 0)
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGTERM


def test_each_hosts_devices_take_the_frames_that_it_loads(monkeypatch):
    monkeypatch.setattr(devices, "Mesh", lambda found, *_, **__: [d.id for d in found])
    monkeypatch.setattr(devices, "NamedSharding", lambda mesh, _: mesh)
    interleaved = [SimpleNamespace(id=n, process_index=n % 2) for n in range(4)]
    assert devices.shardings(interleaved)[1] == [0, 2, 1, 3]


@pytest.fixture
def initialize(monkeypatch):
    """The keywords that jax.distributed.initialize is given. Nothing connects."""
    given = {}
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *_, **keywords: given.update(keywords)
    )
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    return given


@pytest.mark.parametrize(
    ("coordinator", "private"),
    [
        ("127.0.0.1:99", True),
        ("localhost:99", True),
        ("[::1]:99", True),
        ("node1:99", False),
        ("192.0.2.7:99", False),
    ],
)
def test_the_coordinator_listens_everywhere_unless_asked_for_loopback(
    initialize, coordinator, private
):
    cluster.connect(coordinator, 2, 0)
    assert initialize["coordinator_bind_address"] == (coordinator if private else None)


def slurm(tasks_per_node, task, visible, **more):
    return {
        "SLURM_NTASKS": str(2 * tasks_per_node),
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_LOCALID": str(task),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(visible))),
        **more,
    }


@pytest.mark.parametrize(
    ("environment", "wanted"),
    [
        (slurm(1, 0, 8), cluster.ALL_VISIBLE),
        (slurm(8, 5, 8), [5]),
        (slurm(2, 1, 8, SLURM_GPUS_ON_NODE="8"), [4, 5, 6, 7]),
        (slurm(8, 5, 1), cluster.ALL_VISIBLE),
        (slurm(2, 1, 4, SLURM_GPUS_ON_NODE="8"), cluster.ALL_VISIBLE),
        (slurm(2, 1, 4, SLURM_TRES_PER_TASK="gres/gpu=4"), cluster.ALL_VISIBLE),
        (slurm(1, 0, 8, JAX_LOCAL_DEVICE_IDS="2,3"), None),
        (
            {"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"},
            cluster.ALL_VISIBLE,
        ),
        ({}, None),  # a TPU pod
    ],
)
def test_a_nodes_tasks_use_all_its_gpus(initialize, monkeypatch, environment, wanted):
    monkeypatch.setattr(os, "environ", environment)
    cluster.connect(None, None, None)
    assert initialize["local_device_ids"] == wanted


def test_gpus_that_cannot_be_shared_equally_are_refused():
    with pytest.raises(UserError, match="8 GPUs cannot be shared"):
        cluster.gpus_of_task(slurm(3, 0, 8))


def test_jax_leaves_every_gpu_visible_to_a_nodes_only_task():
    port = free_address().partition(":")[2]
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_PROCID": "0"}
    job |= slurm(1, 0, 8, SLURM_NTASKS="1", SLURM_STEP_NUM_NODES="1", JAX_COORDINATOR_PORT=port)
    job["JAX_COORDINATOR_BIND_ADDRESS"] = f"127.0.0.1:{port}"
    program = """
import jax
from twoaspect_jax.training import cluster
cluster.connect(None, None, None)
assert jax.config.values["jax_cuda_visible_devices"] == "all"
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | job, check=True)
