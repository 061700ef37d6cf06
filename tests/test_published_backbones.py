"""ViTs and EfficientNets from their makers' files, against timm and transformers."""

import json
from argparse import Namespace

import numpy as np
import pytest
import safetensors.numpy
from support import images, optional, pretrained_file, run_backbone

from twoaspect_jax.config import load_config
from twoaspect_jax.errors import UserError
from twoaspect_jax.model.backbones import find_backbone, vit_entries
from twoaspect_jax.model.spec import HALF, IMAGENET_MEAN, IMAGENET_STD
from twoaspect_jax.training.start import choose_spec, load_pretrained
from twoaspect_jax.weights import hub, loading
from twoaspect_jax.weights.loading import load_weights
from twoaspect_jax.weights.sidecars import read_sidecars

pytestmark = pytest.mark.usefixtures("full_float32")

FACE_COLOURS = {"mean": (0.55, 0.42, 0.37), "std": (0.28, 0.24, 0.23)}


def assert_agrees(torch, saved, features, size):
    """`features` is PyTorch's: tokens after a class token, or a map."""
    wanted = features(torch.tensor(images(size, 1)).permute(0, 3, 1, 2))
    wanted = wanted[:, 1:] if wanted.ndim == 3 else wanted.permute(0, 2, 3, 1)
    found = run_backbone(saved, images(size, 1))
    assert wanted.std() > 0.1
    np.testing.assert_allclose(found.reshape(wanted.shape), wanted, rtol=0, atol=1e-3)


def described(saved):
    return saved.spec.backbone, saved.spec.image_size, saved.spec.mean, saved.spec.std


def timm_vit(torch, name, **options):
    """With no tensor at a value that would hide its place."""
    torch.manual_seed(0)
    model = optional("timm").create_model(name, **options).eval()
    for parameter in model.parameters():
        parameter += 0.03 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("name", ["efficientnet_b0", "tf_efficientnet_b0"])
@pytest.mark.slow
def test_efficientnet_agrees_with_timm(torch, name):
    file = pretrained_file(name)
    saved = load_weights(file.parent, likely_backbone="efficientnet_b0")
    assert described(saved) == (name, 224, IMAGENET_MEAN, IMAGENET_STD)
    theirs = optional("timm").create_model(name, checkpoint_path=file).eval()
    for size in (224, 75):
        assert_agrees(torch, saved, theirs.forward_features, size)


@pytest.mark.slow
def test_efficientnets_tensors_alone_do_not_tell_its_form(tmp_path):
    (file := tmp_path / "b0.safetensors").symlink_to(pretrained_file("efficientnet_b0"))
    with pytest.raises(UserError, match="fits efficientnet_b0 and tf_efficientnet_b0 alike"):
        load_weights(file)
    named = load_weights(file, likely_backbone="tf_efficientnet_b0")
    assert named.spec.backbone == "tf_efficientnet_b0"


@pytest.mark.slow
def test_googles_vit_agrees_with_transformers(torch):
    name = "vit_base_patch16_224"
    saved = load_weights(find_backbone(name).weights)
    assert described(saved) == (name, 224, HALF, HALF)
    assert pretrained_file(name).with_name("preprocessor_config.json").exists()
    theirs = optional("transformers").ViTModel.from_pretrained(pretrained_file(name).parent).eval()

    def features(x):
        return theirs(x, interpolate_pos_encoding=True).last_hidden_state

    for size in (224, 112):
        assert_agrees(torch, saved, features, size)


@pytest.mark.parametrize(
    ("name", "ours", "size"),
    [
        ("vit_tiny_patch16_384", "vit_tiny_patch16_384", 384),
        ("vit_small_patch14_dinov2", "dinov2_small", 518),
    ],
)
@pytest.mark.slow
def test_timms_vits_bring_their_sizes_and_normalisation(torch, tmp_path, name, ours, size):
    theirs = timm_vit(torch, name, pretrained_cfg_overlay=FACE_COLOURS)
    optional("timm.models._hub").save_for_hf(theirs, tmp_path, safe_serialization=True)
    config = load_config("mtl", {"model.weights": str(tmp_path)})
    saved = load_pretrained(config)
    spec = choose_spec(config, saved.spec.label_set, saved)
    assert (spec.backbone, spec.mean, spec.std) == (ours, *FACE_COLOURS.values())
    assert spec.image_size == (224 if ours == "dinov2_small" else size)
    assert_agrees(torch, saved, theirs.forward_features, size)


@pytest.mark.slow
def test_mae_face_and_fsfm_load_from_their_training_checkpoints(torch, tmp_path, cli):
    theirs = timm_vit(torch, "vit_base_patch16_224", num_classes=0)
    theirs.pos_embed[0, 0] = 0

    def save(name, *more_keys):
        tensors = theirs.state_dict() | {key: torch.ones(1, 1, 512) for key in more_keys}
        content = {"model": tensors, "optimizer": {"state": {}}, "args": Namespace(lr=1e-4)}
        torch.save(content | {"epoch": 400}, tmp_path / name)
        return tmp_path / name

    decoder = "mask_token", "decoder_pos_embed", "decoder_blocks.0.attn.qkv.weight"
    heads = "rep_decoder_embed.weight", "projector.projection_head.0.weight", "predictor.0.bias"
    fsfm = save("checkpoint-400.pth", *decoder, *heads)
    with pytest.raises(UserError, match=r"put pretrain_ds_mean_std\.txt beside it"):
        load_weights(fsfm)
    (tmp_path / "pretrain_ds_mean_std.txt").write_text(2 * (json.dumps(FACE_COLOURS) + "\n"))
    assert described(load_weights(fsfm)) == ("mae_base_patch16_224", 224, *FACE_COLOURS.values())

    file = save("mae_face_pretrain_vit_base.pth", *decoder)
    assert cli("convert", file, "--out", tmp_path / "model")[0] == 0
    saved = load_weights(tmp_path / "model")
    assert described(saved) == ("mae_base_patch16_224", 224, IMAGENET_MEAN, IMAGENET_STD)
    assert_agrees(torch, saved, theirs.forward_features, 224)


def test_a_vit_is_named_only_where_its_heads_are_known():
    def name(width, first_position, heads=0):
        tensors = {"patch_embed.proj.weight": np.empty((width, 3, 8, 8))}
        tensors["pos_embed"] = np.full((1, 1 + 14 * 14, width), first_position)
        found = vit_entries.name_of(tensors, heads)
        return found if vit_entries.entry_named(found) else None

    assert name(384, 1) == name(384, 1, heads=6) == "vit_small_patch8_112"
    assert name(1024, 0) == "mae_large_patch8_112"
    assert name(384, 1, heads=12) is name(384, 0) is name(512, 1) is None


def test_sidecars_count_only_beside_their_own_file(tmp_path):
    pixels = {"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 1, 1]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(pixels), encoding="utf-8-sig")
    assert read_sidecars(tmp_path / "model.safetensors")["mean"] == (0.1, 0.2, 0.3)
    assert read_sidecars(tmp_path / "other.safetensors") == {}
    for text in ("", "[]", '{"mean": [1]}', '{"mean": [123, 116, 103], "std": [58, 57, 57]}'):
        (tmp_path / "pretrain_ds_mean_std.txt").write_text(text)
        with pytest.raises(UserError, match=r"should describe checkpoint-1\.pth, and is damaged"):
            read_sidecars(tmp_path / "checkpoint-1.pth")


def test_an_id_may_name_one_file_whose_sidecar_comes_with_it(tmp_path, monkeypatch):
    (folder := tmp_path / ("a" * 40) / "pretrained" / "ViT-B").mkdir(parents=True)
    safetensors.numpy.save_file({}, folder / "checkpoint.safetensors")
    asked = []

    def fetch(repository, filename, revision, hint, again):
        asked.append((repository, filename, revision))
        if not (folder.parents[1] / filename).exists():
            raise hub.NoSuchFile
        return folder.parents[1] / filename

    monkeypatch.setattr(hub, "_fetch", fetch)
    monkeypatch.setattr(loading, "convert_file", lambda file: file)
    found = load_weights("hf://someone/faces@v1/pretrained/ViT-B/checkpoint.safetensors")
    assert found == folder / "checkpoint.safetensors"
    assert asked == [
        ("someone/faces", "pretrained/ViT-B/checkpoint.safetensors", "v1"),
        ("someone/faces", "pretrained/ViT-B/pretrain_ds_mean_std.txt", "a" * 40),
    ]
