"""emotieff-b0, on a file that its maker's recipe writes from ImageNet's weights."""

import json
import warnings

import cv2
import numpy as np
import onnx
import pytest
from local_servers import Handler, serve
from support import optional, tiny_config

import twoaspect_jax
from twoaspect_jax import UserError
from twoaspect_jax.data.images import read_image
from twoaspect_jax.data.splits import load_data
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.model.backbones import find_backbone
from twoaspect_jax.model.spec import IMAGENET_MEAN, IMAGENET_STD
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.weights import emotieff, hub, named
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.weights.saved import TENSORS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def theirs():
    torch, timm = optional("torch"), optional("timm")
    from safetensors.torch import load_file

    folder = hub.download_folder(find_backbone("tf_efficientnet_b0").weights, [TENSORS], "")
    network = timm.create_model("tf_efficientnet_b0")
    network.load_state_dict(load_file(folder / TENSORS))
    torch.manual_seed(0)
    network.classifier = torch.nn.Linear(1280, 10)
    return network.eval().requires_grad_(False)


def export(network, path, folded=True):
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            torch.zeros(1, 3, 224, 224),
            path,
            opset_version=11,
            do_constant_folding=folded,
            input_names=["input"],
            output_names=["output"],
            dynamic_axes={"input": {0: "batch_size"}, "output": {0: "batch_size"}},
            dynamo=False,
        )
    return path


@pytest.fixture(scope="module")
def file(theirs, tmp_path_factory):
    return export(theirs, tmp_path_factory.mktemp("maker") / named.FILE)


class Maker(Handler):
    def answer(self, path, _):
        self.server.requests.append(path)
        if path == "/blob":
            return self.reply(302, headers={"Location": "/raw"})
        return self.reply(*self.server.response)


@pytest.fixture
def maker(file, monkeypatch, tmp_path):
    with serve(Maker, response=(200, file.read_bytes()), requests=[]) as server:
        monkeypatch.setattr(named, "ADDRESS", f"{server.address}/blob?raw=true")
        monkeypatch.setattr(named, "cache_folder", lambda kind: tmp_path)
        yield server


def test_it_is_fetched_once_and_gives_its_makers_numbers(
    maker, theirs, torch, cli, real_faces, detector, tmp_path
):
    photo = real_faces / "photos/london_002_smiling.jpg"
    command = "predict", "emotieff-b0", photo, "--detector", detector, "--out", tmp_path / "o.csv"
    status, _, errors = cli(*command)
    assert status == 0 and "non-commercial" in errors
    model = twoaspect_jax.load("emotieff-b0", detector=detector)
    assert maker.requests == ["/blob", "/raw"]

    ((face,),) = (frame.faces for frame in model.predict(photo))
    x, y, width, height = face.box
    box = read_image(photo)[0][round(y) : round(y + height), round(x) : round(x + width)]
    pixels = (cv2.resize(box, (224, 224)) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    wanted = theirs(torch.tensor(pixels).float().permute(2, 0, 1)[None])[0]
    assert list(face.expressions) == sorted(face.expressions) and "Contempt" in face.expressions
    np.testing.assert_allclose(list(face.expressions.values()), wanted[:8].softmax(0), atol=1e-4)
    np.testing.assert_allclose([face.valence, face.arousal], wanted[8:].clip(-1, 1), atol=1e-4)

    assert cli("export", "emotieff-b0", "--out", tmp_path / "model")[0] == 0
    assert "non-commercial" in (tmp_path / "model/README.md").read_text()
    assert (
        json.loads((tmp_path / "model/config.json").read_text())["preprocessing"]["crop"] == "box"
    )


@pytest.mark.parametrize(
    ("response", "message"),
    [((404,), "twoaspect convert"), ((200, b"<html>Sign in</html>"), "is not EmotiEffLib's")],
)
def test_a_failed_download_leaves_nothing(maker, tmp_path, response, message):
    maker.response = response
    with pytest.raises(UserError, match=message):
        load_model("emotieff-b0")
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".lock"]


def test_a_graph_that_computes_something_else_is_refused(file, tmp_path):
    model = onnx.load(file)
    [node for node in model.graph.node if node.op_type == "Sigmoid"][-1].op_type = "Tanh"
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(UserError, match="copy differs"):
        emotieff.convert_onnx(tmp_path / "other.onnx")


def test_an_export_that_kept_its_batch_norms_converts_too(theirs, tmp_path, cli):
    file = export(theirs, tmp_path / "kept.onnx", folded=False)
    assert cli("convert", file, "--out", tmp_path / "model")[0] == 0
    found = load_model(tmp_path / "model").weights["backbone/last/bn/var"]
    np.testing.assert_array_equal(found, theirs.bn2.running_var)


def test_training_starts_from_the_same_function_with_statistics(maker, data):
    config = tiny_config(data, model__weights="emotieff-b0")
    training = load_data(config.data)[0]
    start = initial_model(config, training=training)
    assert (start.spec.backbone, start.spec.interaction) == ("tf_efficientnet_b0", "double")
    assert start.crop == "aligned" and not start.trained

    faces = training.faces(np.arange(0, 256, 4))
    folded = initial_model(config)
    found, wanted = (Predictor([m]).feature_maps(faces) for m in (start, folded))
    np.testing.assert_allclose(found, wanted, atol=1e-3 * np.abs(wanted).max())
    assert start.weights["backbone/last/bn/var"].all()
