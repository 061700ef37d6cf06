"""Converts a PyTorch state dict. A file is a given architecture only if every tensor fits it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.model.assembly import abstract_model
from twoaspect_jax.model.backbones import all_backbones, find_backbone, registry, vit_entries
from twoaspect_jax.model.spec import IMAGENET_MEAN, IMAGENET_STD, ModelSpec
from twoaspect_jax.weights.emotieff import convert_onnx
from twoaspect_jax.weights.published_layouts import SMM_EMOTIONNET, TWO_ASPECT, Layout, whole_model
from twoaspect_jax.weights.saved import SavedModel
from twoaspect_jax.weights.sidecars import FSFM, read_sidecars
from twoaspect_jax.weights.state_dict import Tensors, read_state_dict
from twoaspect_jax.weights.translation import Translation

WHOLE_MODELS = {"a Two-Aspect model": TWO_ASPECT, "SMM-EmotionNet": SMM_EMOTIONNET}


class Attempt(NamedTuple):
    """The file read as one architecture."""

    name: str
    spec: ModelSpec
    translation: Translation


def convert_file(file: Path, likely_backbone: str = "", **settings: Any) -> SavedModel:
    """`settings` come before what the files beside it say."""
    if file.suffix.lower() == ".onnx":
        if settings:
            raise UserError(f"{file} tells all that there is to know; give no option but --out.")
        return convert_onnx(file)
    tensors, described = read_state_dict(file), read_sidecars(file)
    likely = [vit_entries.name_of(tensors, described.pop("heads", 0))]
    likely.append(described.pop("architecture", ""))
    likely.insert(0 if registry.is_users_own(likely_backbone) else len(likely), likely_backbone)
    settings = described | settings
    if "rep_decoder_embed.weight" in tensors and not {"mean", "std"} <= settings.keys():
        raise UserError(
            f"{file} is FSFM's, whose normalisation is its own. Keep its name, checkpoint-N.pth, "
            f"and put {FSFM} beside it; or give `twoaspect convert` --mean and --std."
        )
    return convert(tensors, file, list(filter(registry.look_up, likely)), **settings)


def convert(
    tensors: Tensors, source: object, likely_backbones: Sequence[str] = (), **settings: Any
) -> SavedModel:
    """`settings` are ModelSpec's fields, for what the tensors' shapes cannot tell.

    Unless they name the backbone, every architecture is tried, and the likely ones first.
    """
    if "backbone" in settings:
        attempts = [_as_backbone(tensors, settings["backbone"])]
    else:
        attempts = _attempts(tensors, likely_backbones, settings)
    fitting = [attempt for attempt in attempts if not attempt.translation.problems]
    if not fitting:
        raise _misfit(source, tensors, attempts)
    if len(fitting) > 1:
        raise UserError(
            f"{source} fits {' and '.join(attempt.name for attempt in fitting)} alike; name one, "
            "with `twoaspect convert --backbone` or as model.backbone."
        )
    name, spec, translation = fitting[0]
    spec = ModelSpec(**vars(spec) | settings)
    find_backbone(spec.backbone).check(spec)
    trained = spec.label_set.label_names if name in WHOLE_MODELS else ()
    return SavedModel.untuned(spec, translation.weights, trained)


def _attempts(tensors: Tensors, likely: Sequence[str], settings: dict[str, Any]) -> list[Attempt]:
    attempts = []
    for name in likely:
        attempts.append(_as_backbone(tensors, name))
        if not attempts[-1].translation.problems:
            return attempts
    for name, layout in WHOLE_MODELS.items():
        if sizes := _head_sizes(tensors, layout):
            attempts.append(_as_whole_model(tensors, name, sizes | layout.settings | settings))
            if not attempts[-1].translation.problems:
                return attempts  # no backbone has a head's tensors
    return attempts + [
        _as_backbone(tensors, name) for name in all_backbones() if name not in likely
    ]


def _as_backbone(tensors: Tensors, name: str) -> Attempt:
    entry = find_backbone(name)
    spec = ModelSpec(name, image_size=entry.image_size, mean=entry.mean, std=entry.std)
    translation = Translation(tensors, abstract_model(spec))
    translation.rename(entry.keys)
    translation.module("backbone", "")
    return Attempt(name, spec, translation)


def _as_whole_model(tensors: Tensors, name: str, settings: dict[str, Any]) -> Attempt:
    normalisation: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    spec = ModelSpec(**normalisation | settings)
    translation = Translation(tensors, abstract_model(spec))
    whole_model(translation, spec, WHOLE_MODELS[name])
    return Attempt(name, spec, translation)


def _head_sizes(tensors: Tensors, layout: Layout) -> dict[str, int]:
    biases = {
        "regions": f"{layout.prefix}AU_attention_map_module.0.bias",
        "region_width": f"{layout.prefix}AU_Metric_Modules.0.fc.bias",
        "feedforward": f"{layout.prefix}{layout.blocks[0]}.linear1.bias",
    }
    return {field: tensors[key].size for field, key in biases.items() if key in tensors}


def _misfit(source: object, tensors: Tensors, attempts: list[Attempt]) -> UserError:
    """Lists the faults against the nearest architecture, if any is near."""
    near = [a for a in attempts if a.translation.found > len(a.translation.weights) / 2]
    if near or len(attempts) == 1:
        name, _, translation = min(near or attempts, key=lambda a: len(a.translation.problems))
        return UserError(f"{source} does not fit {name}:\n{abridge(translation.problems)}")
    known = ", ".join([*WHOLE_MODELS, *all_backbones(), *registry.FAMILIES])
    return UserError(
        f"{source} fits none of {known}. Its first keys are {list(tensors)[:3]}. For a backbone of "
        "your own, see docs/extending.md."
    )
