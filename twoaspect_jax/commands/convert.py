"""Convert a PyTorch file: a backbone, a whole Two-Aspect model, or SMM-EmotionNet's checkpoint."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from twoaspect_jax.commands import options
from twoaspect_jax.errors import UserError
from twoaspect_jax.model.spec import SMOOTHINGS

# ModelSpec's fields that a flag may give.
TOLD = ("backbone", "mean", "std", "image_size", "interaction", "smoothing", "heads")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="PYTORCH_FILE",
        help=".safetensors, .pth or .ckpt; or EmotiEffLib's enet_b0_8_va_mtl.onnx",
    )
    add("--out", type=options.local_path, required=True, metavar="DIR", help="new or empty")
    add("--backbone", metavar="NAME", help="default: the one that every tensor fits")
    options.add_code(parser)

    add = parser.add_argument_group("what tensors do not tell, if it is unusual").add_argument
    colour: dict[str, Any] = {"type": float, "nargs": 3, "metavar": ("R", "G", "B")}
    add("--mean", help="subtracted from pixels that run from 0 to 1", **colour)
    add("--std", help="by which they are then divided", **colour)
    add("--image-size", type=int, metavar="PIXELS", help="what faces are resized to")
    add("--interaction", choices=("double", "single", "smm"), help="of a whole model")
    add("--smoothing", choices=SMOOTHINGS, help="of a whole model")
    add("--heads", type=int, help="of a whole model")


def run(arguments: Namespace) -> None:
    from twoaspect_jax.weights.convert import convert_file
    from twoaspect_jax.weights.saved import write_model_folder

    told = {name: value for name in TOLD if (value := getattr(arguments, name)) is not None}
    for name in told.keys() & {"mean", "std"}:
        told[name] = tuple(told[name])
    if max(told.get("mean", [0])) > 1:
        raise UserError("--mean and --std are for pixels from 0 to 1; divide both by 255.")
    model = convert_file(arguments.file, **told)
    write_model_folder(model, arguments.out)

    spec = model.spec
    kind = "a whole model" if model.whole else f"the {spec.backbone} backbone"
    uses = "as MODEL, or as --config.model.weights" if model.whole else "as --config.model.weights"
    print(
        f"Wrote {kind} to {arguments.out}, for {spec.image_size} px with mean {spec.mean} and "
        f"std {spec.std}. Use it {uses}."
    )
