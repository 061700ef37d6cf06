"""The rest of docs/extending.md: its page, its stages and its data source."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import EXAMPLES, HEADLESS, TESTS, optional, random_faces, tiny_flags

import twoaspect_jax
from twoaspect_jax import UserError
from twoaspect_jax.data.folder import open_split
from twoaspect_jax.data.timeline import time_order
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.user_code import run_file


def test_each_example_is_short_and_in_the_docs():
    page = (EXAMPLES.parent / "extending.md").read_text(encoding="utf-8")
    for file in EXAMPLES.glob("*.py"):
        assert len(file.read_text().splitlines()) <= 60 and f"(examples/{file.name})" in page


@pytest.mark.slow
def test_the_seven_classes_example(data, tmp_path):
    classes = run_file(EXAMPLES / "seven_classes.py")["CLASSES"]
    for split in ("training", "validation"):
        for index, photo in enumerate(sorted(data.glob(f"*/{split}-*/*.jpg"))[:28]):
            (folder := tmp_path / "crops" / split / classes[index % 7]).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(photo, folder / f"photo {index}.jpg")
    flags = tiny_flags("data", **HEADLESS, train__epochs=1, data__keep_partial_labels=False)[1:]
    example = [sys.executable, EXAMPLES / "seven_classes.py", "crops", "data", *flags]
    subprocess.run(example, cwd=tmp_path, check=True)
    summary = json.loads((tmp_path / "runs/seven_classes/summary.json").read_text())
    assert list(summary["f1_by_expression"]) == classes and summary["rows"] == 28
    assert summary["score"] == pytest.approx(np.mean(list(summary["f1_by_expression"].values())))


def test_stages_for_any_number_of_faces(aligned):
    faces = random_faces(11)
    stages = aligned.stages(iter(faces))
    assert stages["attention"].shape == (11, 2, 2, 12) and "feature_map" not in stages
    assert stages["features"]["au"].shape == (11, 12, 4) and stages["pooled"].shape == (11, 48)
    photo = aligned.predict_image(faces[10]).faces[0]
    found = np.hstack([stages["outputs"][task][10] for task in CHALLENGE.tasks])
    np.testing.assert_allclose(found, photo.outputs(CHALLENGE), atol=1e-5)

    (feature_map,) = aligned.stages(faces[10:], "feature_map").values()
    np.testing.assert_allclose(feature_map.mean(axis=(1, 2)), stages["pooled"][10:], atol=1e-5)
    assert aligned.stages([])["outputs"]["va"].shape == (0, 2)
    for arguments, message in (([faces[0]], "single image"), ([faces, "eyes"], "no stage 'eyes'")):
        with pytest.raises(UserError, match=message):
            aligned.stages(*arguments)


def test_the_rows_are_an_ordinary_data_source(own_data):
    split = open_split(own_data, "validation")
    order = time_order(split.rows)
    Image.open(split.paths[order[1]]).convert("L").save(split.paths[order[1]])
    Image.open(split.paths[order[2]]).resize((150, 150)).save(split.paths[order[2]])
    builder = twoaspect_jax.dataset_builder(own_data, "validation")
    tfds = optional("tensorflow_datasets")
    source = tfds.builder_from_directory(builder.data_dir).as_data_source(split="validation")

    records = list(source)
    np.testing.assert_array_equal([record["image"] for record in records], split.faces(order))
    found = [[r["valence"], r["arousal"], r["expression"], *r["action_units"]] for r in records]
    labels = split.rows.labels[order]
    wanted = np.where(np.isnan(labels), [-5, -5, *[-1] * 13], labels)
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    assert [r["frame"] for r in records] == list(split.rows.frames[order])
    assert builder.info.features["expression"].names[4] == "Happiness"

    file = own_data / "validation_set_annotations.txt"
    file.write_text(f"{split.rows.images[0]},0.5,-5,-1" + ",-1" * 12)
    again = twoaspect_jax.dataset_builder(own_data, "validation").as_data_source(split="validation")
    assert len(again) == 1 and again[0]["valence"] == 0.5


def test_the_pages_snippets_run(workdir, data, detector, real_faces, tmp_path, monkeypatch):
    page = (TESTS.parent / "docs" / "extending.md").read_text(encoding="utf-8")
    (tmp_path / "runs").mkdir()
    links = {"runs/mtl": workdir, "DATA": data, "photo.png": real_faces / "photos/astronaut.png"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("twoaspect_jax.inference.yunet.default_detector", lambda: detector)
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, names)
    assert len(names["stages"]["attention"]) == 1 and names["record"]["image"].shape == (
        112,
        112,
        3,
    )
