import shutil

import nbclient
import nbformat
from support import TESTS, tiny_flags


def test_the_colab_notebook_runs_on_a_cpu(data, tmp_path):
    notebook = nbformat.read(TESTS.parent / "tools" / "colab.ipynb", as_version=4)
    flags = [flag for flag in tiny_flags("", data__drawn_people=9)[1:] if "data.root" not in flag]
    flags += ["--config.model.freeze_backbone=False", "--config.train.augment=True"]
    archive = shutil.make_archive(tmp_path / "data", "zip", data)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += f"\nDATA, RUNS, SETTINGS = {archive!r}, 'my runs', {' '.join(flags)!r}"

    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    assert (tmp_path / "my runs/demo/summary.json").exists()
    for name in ("summary.json", "report.html", "faces.csv", "overlay.mp4", "timeline.png"):
        assert (tmp_path / "my runs/mtl" / name).stat().st_size
