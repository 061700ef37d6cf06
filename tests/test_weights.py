import json
import os
import shutil
import socket
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
from reference import recipe
from support import TESTS, optional, pretrained_file, random_faces, tiny_model, whole_state_dict

from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.model.spec import HALF
from twoaspect_jax.weights.convert import convert
from twoaspect_jax.weights.loading import load_model, load_weights
from twoaspect_jax.weights.saved import write_model_folder
from twoaspect_jax.weights.state_dict import read_state_dict


@pytest.mark.slow
def test_inception_converts_from_safetensors_and_pth(tmp_path, cli):
    torch, file = optional("torch"), pretrained_file("inception")
    torch.save(
        {f"module.{k}": torch.tensor(v) for k, v in read_state_dict(file).items()},
        tmp_path / "i.pth",
    )
    tool = [sys.executable, TESTS.parent / "tools" / "convert_weights.py"]
    subprocess.run([*tool, file, "--out", tmp_path / "a"], check=True)
    assert cli("convert", tmp_path / "i.pth", "--out", tmp_path / "b")[0] == 0
    a, b = load_weights(tmp_path / "a"), load_weights(tmp_path / "b")
    assert a.spec.mean == HALF and all(
        np.array_equal(a.weights[name], w) for name, w in b.weights.items()
    )
    trained = [w.size for name, w in a.weights.items() if not name.endswith(("mean", "var"))]
    assert round(sum(trained) / 1e6, 2) == 8.97
    with pytest.raises(UserError, match="only a backbone"):
        load_model(tmp_path / "a")


def test_every_key_that_does_not_fit_is_named():
    tensors = whole_state_dict(recipe.head_weights())
    tensors["EmotionNet.AU_attention_classification_module.0.weight"] = tensors["pos_embedding"] = (
        np.ones(3)
    )
    assert convert(tensors, "file").whole
    del tensors["temporal_u.AU"]
    tensors |= {"VA_q": np.ones((1, 2, 24)), "extra.weight": np.ones(1)}
    with pytest.raises(UserError) as error:
        convert(tensors, "file")
    assert str(error.value).splitlines()[1:] == [
        "VA_q has shape [1, 2, 24], not [1, 1, 24]",
        "temporal_u.AU is missing",
        "extra.weight is unknown",
    ]


def test_a_pickle_is_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    optional("torch").save({"state_dict": MakesFolder()}, tmp_path / "bad.pth")
    with pytest.raises(UserError, match="weights_only"):
        read_state_dict(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


def test_an_export_loads_by_path_and_by_hub_id(workdir, tmp_path, cli, monkeypatch):
    folder = tmp_path / "model"
    assert cli("export", workdir, "--out", folder)[0] == 0
    assert "not empty" in cli("export", workdir, "--out", folder)[2]
    card, summary = (
        (folder / "README.md").read_text(),
        json.loads((workdir / "summary.json").read_text()),
    )
    assert f"{summary['score']:.3f}" in card and str(workdir.parent) not in card

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: folder / name)
    wanted = load_model(workdir)
    for found in (load_model(folder), load_model("someone/affect-model")):
        assert found.spec == wanted.spec
        assert all(np.array_equal(found.weights[name], w) for name, w in wanted.weights.items())


@pytest.mark.slow
def test_no_network_gives_one_clear_message(data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
    command = [
        sys.executable,
        "-m",
        "twoaspect_jax.main",
        "--config=demo",
        f"--config.data.root={data}",
    ]
    offline = os.environ | {
        "HF_ENDPOINT": address,
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    run = subprocess.run(
        command, cwd=tmp_path, env=offline, capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "model.weights: " in run.stderr and "could not be downloaded" in run.stderr
    assert "Connection refused" in run.stderr


def test_a_damaged_model_folder_is_named(model_folder, tmp_path):
    file = shutil.copytree(model_folder, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        load_model(file.parent)


def test_zeroed_weights_are_refused(model_folder, tmp_path):
    file = shutil.copytree(model_folder, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-99] + bytes(99))
    with pytest.raises(UserError, match=r"model\.safetensors is damaged: its SHA-256"):
        load_model(file.parent)


def test_any_malformed_description_gets_a_message(model_folder, tmp_path):
    file = shutil.copytree(model_folder, tmp_path / "model") / "config.json"
    good = json.loads(file.read_text())

    def spoilt(value):
        """Copies with one part, at any depth, replaced or left out."""
        yield from (None, "text", -1.5, [[]], {"?": "?"})
        if isinstance(value, dict):
            for key, part in value.items():
                yield from (value | {key: other} for other in spoilt(part))
                if key in ("preprocessing", "mean", "sha256", "trained", "format_version"):
                    yield {name: other for name, other in value.items() if name != key}
        elif isinstance(value, list) and value and value != good["trained"]:
            yield from (value[1:], [None, *value[1:]])

    for description in spoilt(good):
        file.write_text(json.dumps(description))
        with pytest.raises(UserError):
            load_model(file.parent)
            pytest.fail(f"{description} was taken")


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "inception", "image_size": 64},
        {
            "backbone": "dinov2_small",
            "backbone_blocks": 1,
            "image_size": 28,
            "time_aware": True,
            "initial_state": False,
        },
    ],
)
@pytest.mark.slow
def test_onnxruntime_matches_frame_by_frame(tmp_path, cli, settings):
    optional("jax2onnx")
    saved = tiny_model(**settings)
    write_model_folder(saved, tmp_path / "model")
    assert cli("export", tmp_path / "model", "--out", tmp_path / "out", "--onnx")[0] == 0
    session = optional("onnxruntime").InferenceSession(tmp_path / "out" / "model.onnx")

    people, state, found = (
        random_faces(8).reshape(2, 4, 112, 112, 3),
        np.zeros((2, 22), np.float32),
        [],
    )
    for frame in range(4):
        timing = {"gaps": np.full(2, 3, np.float32), "starts": np.full(2, frame == 0)}
        outputs, state = session.run(None, {"faces": people[:, frame], "state": state, **timing})
        found.append(outputs)
    predictor = Predictor([saved], precision="float32")
    logits = predictor.smooth(
        predictor.logits(np.vstack(people)), np.full(8, 3), np.arange(8) % 4 == 0
    )
    np.testing.assert_allclose(
        np.stack(found, axis=1).reshape(8, 22), predictor.outputs(logits), atol=1e-3
    )
