import csv
import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
# Most of the tests' time is compilation, which this cuts. Commands that they start inherit it.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE"
)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(50_000)  # each full collection walks all that JAX has cached


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Tests, and the commands that they start, share a cache of their own."""
    from twoaspect_jax.devices import use_compilation_cache

    os.environ["TWOASPECT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    use_compilation_cache()


@pytest.fixture(autouse=True)
def no_backbones_of_other_tests():
    from twoaspect_jax.model.backbones import registry

    registry._added.clear()


@pytest.fixture
def full_float32():
    """For tests that call single layers, as the model and the train step set it for theirs."""
    from twoaspect_jax.model.precision import products_in

    with products_in(np.float32):
        yield


@pytest.fixture(scope="session")
def real_faces():
    from support import skip_outside_ci

    if not os.environ.get("TWOASPECT_FACES"):
        skip_outside_ci(
            "TWOASPECT_FACES does not name a folder of real faces (docs/development.md)"
        )
    return Path(os.environ["TWOASPECT_FACES"]).resolve()


@pytest.fixture(scope="session")
def detector(real_faces):
    return real_faces / "detector" / "face_detection_yunet_2023mar.onnx"


@pytest.fixture(scope="session")
def data():
    """A small drawn data set. Tests that change it use own_data."""
    from twoaspect_jax.data.drawn import drawn_folder

    return drawn_folder(9)


@pytest.fixture
def own_data(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


@pytest.fixture(scope="session")
def workdir(data, tmp_path_factory):
    """A finished run of the tiny model. Tests that change it use own_workdir."""
    from support import tiny_config

    from twoaspect_jax.training.loop import train_and_evaluate

    folder = tmp_path_factory.mktemp("run")
    train_and_evaluate(tiny_config(data), folder)
    return folder


@pytest.fixture
def own_workdir(workdir, tmp_path):
    return shutil.copytree(workdir, tmp_path / "run")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from support import tiny_model

    from twoaspect_jax.weights.saved import write_model_folder

    folder = tmp_path_factory.mktemp("model")
    write_model_folder(tiny_model(), folder)
    return folder


@pytest.fixture
def cli(capsys):
    """Runs `twoaspect`, and gives its exit status, output and errors."""
    from twoaspect_jax.commands import main

    def run(*arguments):
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def predict(cli, model_folder, tmp_path):
    def run(*arguments):
        status, _, errors = cli("predict", model_folder, *arguments, "--out", tmp_path / "out.csv")
        with (tmp_path / "out.csv").open(newline="") as file:
            return status, list(csv.DictReader(file)), errors

    return run


@pytest.fixture(scope="session")
def aligned(model_folder):
    import twoaspect_jax

    return twoaspect_jax.load(model_folder, aligned=True)


@pytest.fixture
def torch():
    from support import optional

    torch = optional("torch")
    with torch.no_grad():
        yield torch
