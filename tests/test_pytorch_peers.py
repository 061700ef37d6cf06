"""Agreement with torchvision and transformers, and the honesty of the benchmark's baseline."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from reference import recipe
from support import (
    EXAMPLES,
    backbone_of,
    expected_logits,
    images,
    optional,
    pretrained_file,
    random_faces,
    random_labels,
    run_backbone,
    whole_state_dict,
)
from test_train_step import task_losses

from twoaspect_jax.config import load_config
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.model.assembly import weights_of
from twoaspect_jax.model.backbones import Backbone, register_backbone, vit, vit_entries
from twoaspect_jax.model.kernels import batch_norm_activate
from twoaspect_jax.model.layers import batch_norm
from twoaspect_jax.model.rematerialization import rematerialize_blocks
from twoaspect_jax.training.augment import jitter
from twoaspect_jax.training.losses import balanced_weights
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.weights.convert import convert
from twoaspect_jax.weights.loading import load_weights
from twoaspect_jax.weights.state_dict import read_state_dict

pytestmark = pytest.mark.usefixtures("full_float32")


@pytest.mark.slow
def test_the_benchmarks_baseline_is_the_papers_model(torch):
    from benchmarks.pytorch_model import TwoAspect

    model = TwoAspect().eval()
    tensors = {k: torch.tensor(v) for k, v in whole_state_dict(recipe.head_weights()).items()}
    assert not model.load_state_dict(tensors, strict=False).missing_keys
    head = model.head(torch.tensor(recipe.feature_maps()).permute(0, 3, 1, 2), 6)
    np.testing.assert_allclose(head, expected_logits("head/double/ts"), rtol=0, atol=1e-4)
    whole = model(torch.tensor(images(224, 6)).permute(0, 3, 1, 2), 6)
    np.testing.assert_allclose(whole, expected_logits("full/double/ts"), rtol=0, atol=0.01)


@pytest.mark.slow
def test_vgg16_agrees_with_torchvision(torch):
    theirs = optional("torchvision").models.vgg16(init_weights=False).eval()
    names = {
        "pre_logits.fc1": "classifier.0",
        "pre_logits.fc2": "classifier.3",
        "head.fc": "classifier.6",
    }
    tensors = {}
    for key, tensor in read_state_dict(pretrained_file("vgg16")).items():
        layer, _, part = key.rpartition(".")
        flat = tensor.reshape(len(tensor), -1) if layer in names and tensor.ndim > 1 else tensor
        tensors[f"{names.get(layer, layer)}.{part}"] = flat
    theirs.load_state_dict({key: torch.tensor(tensor) for key, tensor in tensors.items()})
    theirs.classifier = theirs.classifier[:5]

    from_timm, from_torchvision = load_weights(pretrained_file("vgg16")), convert(tensors, "vgg16")
    for saved, size in ((from_timm, 224), (from_torchvision, 100)):
        wanted = theirs(torch.tensor(images(size, 1)).permute(0, 3, 1, 2))
        found = run_backbone(saved, images(size, 1))[:, 0, 0]
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-3)


def patch_tokens(torch, model, x):
    return model.eval()(torch.tensor(x).permute(0, 3, 1, 2)).last_hidden_state[:, 1:]


@pytest.mark.parametrize(("size", "blocks"), [(224, 0), (98, 4)])
@pytest.mark.slow
def test_dinov2_agrees_with_transformers(torch, size, blocks):
    settings = {"model.backbone": "dinov2_small", "model.backbone_blocks": blocks}
    saved = initial_model(load_config("mtl", settings))
    theirs = optional("transformers").Dinov2Model.from_pretrained(
        pretrained_file("dinov2_small").parent, num_hidden_layers=blocks or 12
    )
    found = run_backbone(saved, images(size))
    wanted = patch_tokens(torch, theirs, images(size))
    np.testing.assert_allclose(found.reshape(wanted.shape), wanted, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_the_examples_resnet18_agrees_with_timm(torch):
    saved = initial_model(load_config(EXAMPLES / "resnet18.py"))
    theirs = optional("timm").create_model("resnet18", checkpoint_path=pretrained_file("resnet18"))
    hub_config = json.loads(pretrained_file("resnet18").with_name("config.json").read_text())
    usual = hub_config["pretrained_cfg"]
    assert (list(saved.spec.mean), list(saved.spec.std)) == (usual["mean"], usual["std"])
    assert saved.spec.image_size == usual["input_size"][-1]
    for size in (224, 75):
        wanted = theirs.eval().forward_features(torch.tensor(images(size)).permute(0, 3, 1, 2))
        found = run_backbone(saved, images(size))
        np.testing.assert_allclose(found, wanted.permute(0, 2, 3, 1), rtol=0, atol=1e-3)


@pytest.mark.parametrize("gated", [False, True])  # the giant model's layers are gated
@pytest.mark.slow
def test_a_small_dinov2_and_its_gradients(torch, tmp_path, gated):
    transformers = optional("transformers")
    sizes = {
        "hidden_size": 128,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "image_size": 518,
    }
    config = transformers.Dinov2Config(**sizes, use_swiglu_ffn=gated, initializer_range=0.1)
    theirs = transformers.Dinov2Model(config)
    sizes = {"width": 128, "depth": 2, "heads": 2, "patch": 14, "grid": 37}
    build = partial(vit.ViT, **sizes, layer_scale=True, gated=gated)
    register_backbone("small_dinov2", Backbone(build, 128, keys=vit_entries.KEYS))

    def as_ours():
        theirs.save_pretrained(tmp_path)
        return convert(read_state_dict(tmp_path / "model.safetensors"), "", backbone="small_dinov2")

    ours = backbone_of(as_ours())
    found = run_backbone(as_ours(), images(56))
    with torch.enable_grad():
        wanted = patch_tokens(torch, theirs, images(56))
        (wanted**3).mean().backward()
    np.testing.assert_allclose(found.reshape(wanted.shape), wanted.detach(), rtol=0, atol=1e-3)

    def loss(model, x):
        if gated:
            rematerialize_blocks(model)
        return (model(x) ** 3).mean()

    gradients = weights_of(jax.jit(jax.grad(loss))(ours, images(56)))
    for parameter in theirs.parameters():
        parameter.copy_(0 if parameter.grad is None else parameter.grad)
    for name, gradient in as_ours().weights.items():
        found = gradients[name.removeprefix("backbone/")]
        np.testing.assert_allclose(found, gradient, atol=1e-3 * abs(gradient).max(), err_msg=name)


@pytest.mark.parametrize("factors", [(1.3, 0.7, 1.2, 0.08), (0.6, 1.4, 0.6, -0.1), (1, 1, 1, 0)])
def test_colour_jitter_agrees_with_torchvision(torch, factors):
    adjust = optional("torchvision").transforms.functional
    planes = np.moveaxis(random_faces(3) / np.float32(255), -1, 0)
    wanted = torch.tensor(np.array(planes)).transpose(0, 1)
    for name, factor in zip(("brightness", "contrast", "saturation", "hue"), factors, strict=True):
        wanted = getattr(adjust, f"adjust_{name}")(wanted, factor)
    np.testing.assert_allclose(jitter(planes, *factors), wanted.transpose(0, 1), atol=1e-5)


def test_weighted_losses_agree_with_pytorch(torch):
    labels, functional = random_labels(50), torch.nn.functional
    logits, weights = (
        np.random.default_rng(1).normal(size=(50, 22)),
        balanced_weights(labels, CHALLENGE, np.ones(50)),
    )
    found = task_losses(logits, labels, weights)
    x, y, classes, positives = (
        torch.tensor(array).double() for array in (logits, labels, *weights.values())
    )
    entropy = functional.cross_entropy(x[:, 2:10], y[:, 2].long(), classes)
    binary = functional.binary_cross_entropy_with_logits(x[:, 10:], y[:, 3:], pos_weight=positives)
    np.testing.assert_allclose([found["expression"], found["au"]], [entropy, binary], rtol=1e-5)


def test_running_statistics_agree_with_pytorch(torch):
    x = np.random.default_rng(0).normal(2, 3, (5, 4)).astype(np.float32)
    ours, theirs = batch_norm(4, rngs=nnx.Rngs(0)), torch.nn.BatchNorm1d(4)
    np.testing.assert_allclose(
        batch_norm_activate(ours, x), theirs(torch.tensor(x)).relu(), atol=1e-5
    )
    np.testing.assert_allclose(ours.mean[...], theirs.running_mean, rtol=1e-5)
    np.testing.assert_allclose(ours.var[...], theirs.running_var, rtol=1e-5)
