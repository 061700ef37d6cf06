"""What the makers' files beside a PyTorch file say of it, which its tensors cannot."""

import json
from pathlib import Path
from typing import Any

from twoaspect_jax.errors import UserError, one_line

TIMM, TRANSFORMERS, FSFM = "config.json", "preprocessor_config.json", "pretrain_ds_mean_std.txt"
HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def sidecar_names(filename: str) -> tuple[str, ...]:
    """Only a file under its maker's name has any: a folder of downloads may hold other models'."""
    if filename in HUB_FILES:
        return TIMM, TRANSFORMERS
    return (FSFM,) if filename.startswith("checkpoint") else ()


def read_sidecars(file: Path) -> dict[str, Any]:
    """Any of "mean", "std", a ViT's "heads", and timm's name of the "architecture"."""
    found: dict[str, Any] = {}
    for path in map(file.with_name, sidecar_names(file.name)):
        if path.is_file():
            try:
                found |= _read(path.name, path.read_text(encoding="utf-8-sig"))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise UserError(
                    f"{path} should describe {file.name}, and is damaged "
                    f"({type(error).__name__}: {one_line(error)}); fetch it again."
                ) from None
    return found


def _read(name: str, text: str) -> dict[str, Any]:
    # FSFM's training adds a line at each launch, and its own code reads the first.
    content, _ = json.JSONDecoder().raw_decode(text.lstrip())
    if name == FSFM:
        return _normalisation(content["mean"], content["std"])
    if name == TRANSFORMERS:
        if not content.get("do_normalize", True):
            return _normalisation([0] * 3, [1] * 3)
        return _normalisation(content["image_mean"], content["image_std"])
    if usual := content.get("pretrained_cfg"):
        architecture = str(content["architecture"])
        return _normalisation(usual["mean"], usual["std"]) | {"architecture": architecture}
    return {"heads": content["num_attention_heads"]} if content.get("model_type") == "vit" else {}


def _normalisation(mean: Any, std: Any) -> dict[str, Any]:
    colours = {"mean": tuple(map(float, mean)), "std": tuple(map(float, std))}
    if any(len(colour) != 3 or not all(0 <= x <= 1 for x in colour) for colour in colours.values()):
        raise ValueError("the mean and the deviation must each be 3 numbers from 0 to 1")
    return colours
