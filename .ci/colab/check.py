"""Runs tools/colab.ipynb from top to bottom on a likeness of a Colab machine, without its device.

    python .ci/colab/check.py gpu|tpu SOURCE [--data DATA] [--settings FLAGS]

The machine is Python 3.13 with the versions in gpu.txt or tpu.txt. SOURCE, this project's zip or
wheel, is uploaded on the first and linked to on the second. It needs uv.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
TINY = (
    "--config.data.drawn_people=3 --config.data.keep_partial_labels --config.train.epochs=2 "
    "--config.train.batch_size=16 --config.model.backbone=tiny --config.model.image_size=32 "
    "--config.model.interaction=none"
)
DATA = HERE.parents[1] / "tests" / "formats" / "1" / "data"

# Colab's kernel has these loaded before the first cell.
BEFORE = """
import pathlib, sys, types
import google, numpy
colab = sys.modules["google.colab"] = google.colab = types.ModuleType("google.colab")
colab.drive = types.SimpleNamespace(mount=lambda folder: None)
upload = {{"renamed (1).bin": pathlib.Path({source!r}).read_bytes()}}
colab.files = types.SimpleNamespace(upload=lambda: upload)
"""
AFTER = """
import json, signal, time
from tensorboard import manager
(board,) = manager.get_all()
try:
    for _ in range(60):
        tags = json.load(urllib.request.urlopen(f"http://localhost:{board.port}/data/plugin/scalars/tags"))
        if "validation/score" in tags.get(f"{CONFIG}/tensorboard", ()):
            break
        time.sleep(1)
    else:
        raise AssertionError(f"TensorBoard shows only {tags}")
finally:
    os.kill(board.pid, signal.SIGKILL)
"""
RUN_ALL = """
import nbclient, nbformat, sys
notebook = nbformat.read(sys.argv[1], as_version=4)
try:
    nbclient.execute(notebook, timeout=None)
finally:
    for cell in notebook.cells:
        print(*(output.get("text", "") for output in cell.get("outputs", ())), sep="", end="")
"""


def make_machine(kind: str, folder: Path) -> dict[str, str]:
    """Gives its environment variables."""
    venv = folder / "venv"
    subprocess.run(["uv", "venv", "--quiet", "--python", "3.13", venv], check=True)
    install = ["uv", "pip", "install", "--quiet", "--python", venv, "--no-deps"]
    subprocess.run([*install, "--requirements", HERE / f"{kind}.txt"], check=True)
    (folder / "tmp").mkdir()
    environment = os.environ | {
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        "TMPDIR": str(folder / "tmp"),
        "TWOASPECT_CACHE": str(folder / "cache"),
        "JAX_PLATFORMS": "cpu",
        "COLAB_TPU_1VM": "1" if kind == "tpu" else "",
    }
    if kind == "tpu":
        environment["PIP_FIND_LINKS"] = str(empty_libtpu(folder))
    return environment


def empty_libtpu(folder: Path) -> Path:
    """A wheel with no code, so that the `tpu` extra installs without a TPU's runtime."""
    wanted = re.search(r"libtpu==([\d.]+\d)", " ".join(metadata.requires("jax") or ()))
    assert wanted
    version = f"{wanted[1]}.999"  # ahead of any real one
    path, info = folder / f"libtpu-{version}-py3-none-any.whl", f"libtpu-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: libtpu\nVersion: {version}\n"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return path


def filled_in(settings: dict[str, str], source: Path) -> str:
    notebook = json.loads((HERE.parents[1] / "tools" / "colab.ipynb").read_text(encoding="utf-8"))
    cells = notebook["cells"]
    form = next(cell for cell in cells if "parameters" in cell["metadata"].get("tags", ()))
    form["source"] += [f"\n{name} = {value!r}" for name, value in settings.items()]
    form["source"].append(BEFORE.format(source=str(source)))
    cells[-1]["source"].append(AFTER)
    return json.dumps(notebook)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=("gpu", "tpu"))
    parser.add_argument("source", type=Path)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--settings", default=f"{TINY} --config.data.min_video_rows=1")
    arguments = parser.parse_args()
    source = arguments.source.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment, runs = (
            make_machine(arguments.kind, folder),
            folder / "MyDrive" / "my $runs {1}",
        )
        settings = {
            "SOURCE": "" if arguments.kind == "gpu" else source.as_uri(),
            "DATA": shutil.make_archive(str(folder / "data"), "zip", arguments.data),
            "RUNS": str(runs),
            "SETTINGS": arguments.settings,
        }
        (folder / "colab.ipynb").write_text(filled_in(settings, source), encoding="utf-8")
        run_all = ["python", "-c", RUN_ALL, "colab.ipynb"]
        subprocess.run(run_all, cwd=folder, env=environment, check=True)

        for file in ("summary.json", "report.html", "faces.csv", "overlay.mp4", "timeline.png"):
            assert (runs / "mtl" / file).stat().st_size
        packages = [str(path) for path in folder.glob("venv/lib/*/site-packages")]
        versions = {
            d.name.replace("_", "-"): d.version for d in metadata.distributions(path=packages)
        }
        if arguments.kind == "gpu":
            assert versions["jax-cuda12-plugin"] == versions["jaxlib"] and "libtpu" not in versions
        else:
            assert "libtpu" in versions and "jax-cuda12-plugin" not in versions
    print(f"The notebook works on the {arguments.kind.upper()} list, with JAX {versions['jax']}.")


if __name__ == "__main__":
    main()
