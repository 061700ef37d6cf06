"""Parity with what the published PyTorch models output for seeded weights and inputs."""

from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image
from reference import recipe
from support import EXPECTED, expected_logits, optional, whole_state_dict

from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.programs import for_inference
from twoaspect_jax.model.assembly import assemble
from twoaspect_jax.model.preprocessing import preprocess
from twoaspect_jax.weights.convert import convert
from twoaspect_jax.weights.loading import load_model

close = partial(np.testing.assert_allclose, rtol=0, atol=1e-4)
ONE_VIDEO = np.ones(6, np.float32), np.arange(6) == 0


def reference_model(**settings):
    return convert(whole_state_dict(recipe.head_weights()), "reference", **settings)


def resized_as_the_reference(size):
    """Pillow rounds to 8 bits. Doing the same leaves only the network to compare."""
    images = map(Image.fromarray, recipe.frames())
    return np.stack([image.resize((size, size), Image.Resampling.BILINEAR) for image in images])


def run_head(saved):
    """As the predictor runs it, with batch norm folded."""

    def head(weights, maps):  # in one program, so that the backbone is never folded
        model = for_inference(saved.spec, weights, np.float32, jax.devices()[0])
        stages = model.head(maps)
        return stages, model.smooth(stages["logits"], *ONE_VIDEO)

    return jax.jit(head)(saved.weights, recipe.feature_maps())


@pytest.mark.parametrize(
    ("interaction", "smoothing"),
    [("double", "ts"), ("double", "none"), ("double", "bts"), ("single", "ts"), ("smm", "ts")],
)
def test_every_variant_of_the_head(interaction, smoothing):
    stages, logits = run_head(reference_model(interaction=interaction, smoothing=smoothing))
    close(stages["attention"], EXPECTED["head/attention"])
    close(stages["regions"], EXPECTED["head/regions"])
    for block in range(2 if interaction == "double" else 1):
        close(stages["perspectives"][:, block], EXPECTED[f"head/aspect_{block}"])
    for task, key in {"va": "VA", "expression": "EXPR", "au": "AU"}.items():
        close(stages["features"][task].squeeze(), EXPECTED[f"head/{interaction}/features/{key}"])
    close(logits, expected_logits(f"head/{interaction}/{smoothing}"))


def test_regions_with_batch_statistics():
    saved = reference_model()

    def regions(weights, maps):
        model = assemble(saved.spec, weights)
        model.train()
        return model.head(maps)["regions"]

    close(
        jax.jit(regions)(saved.weights, recipe.feature_maps()),
        EXPECTED["head/regions_batch_statistics"],
    )


def test_whole_model_from_frames():
    saved = reference_model()
    predictor = Predictor([saved], precision="float32")
    logits = predictor.smooth(predictor.logits(recipe.frames()), *ONE_VIDEO)[:, 0]
    close(logits, expected_logits("full/double/ts"), atol=0.01)


def test_backbone_as_training_runs_it():
    saved = reference_model()

    def backbone(weights, frames):
        return assemble(saved.spec, weights).backbone(preprocess(frames / 255, saved.spec))

    maps = np.asarray(jax.jit(backbone)(saved.weights, resized_as_the_reference(224)))
    close(maps.mean(axis=(1, 2)), EXPECTED["full/feature_maps_mean"])
    close(maps[..., ::16], EXPECTED["full/feature_maps_every_16th_channel"], atol=1e-3)


@pytest.mark.slow
def test_smm_emotionnet_checkpoint(tmp_path, cli):
    torch = optional("torch")
    head = recipe.head_weights(layout="layout_smm_emotionnet.json")
    tensors = {k: torch.tensor(v) for k, v in whole_state_dict(head, "backbone_CNN").items()}
    torch.save({"epoch": 3, "state_dict": tensors, "optimizer_states": [{}]}, tmp_path / "smm.ckpt")
    assert cli("convert", tmp_path / "smm.ckpt", "--out", tmp_path / "smm")[0] == 0

    predictor = Predictor([load_model(tmp_path / "smm")], batch_size=2, precision="float32")
    logits = predictor.logits(resized_as_the_reference(predictor.models[0].spec.image_size))
    close(logits[:, 0], expected_logits("full/smm_emotionnet/none"), atol=1e-3)
    smoothed, mu = predictor.smooth(logits, *ONE_VIDEO), np.array([9] * 10 + [7] * 12)
    close(smoothed[0], logits[0])
    close(smoothed[1], (logits[1] + mu * logits[0]) / (1 + mu))
