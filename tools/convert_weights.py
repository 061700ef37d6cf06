"""Converts a PyTorch state dict into a folder that training or `twoaspect predict` loads.

The file may hold a backbone (Inception V3, VGG16, DINOv2), a whole Two-Aspect model, or
SMM-EmotionNet's published checkpoint. docs/weights.md has the details.
"""

import argparse
from pathlib import Path

from twoaspect_jax.commands.options import local_path
from twoaspect_jax.errors import command_line


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, metavar="PYTORCH_FILE", help=".safetensors, .pth or .ckpt"
    )
    parser.add_argument(
        "--out", type=local_path, required=True, metavar="DIR", help="a new or empty folder"
    )
    told = parser.add_argument_group("what a whole model's tensors do not tell")
    told.add_argument("--interaction", choices=("double", "single", "smm"), help="default: double")
    told.add_argument("--smoothing", choices=("ts", "bts", "none"), help="default: ts")
    told.add_argument("--heads", type=int, help="default: 4")
    told.add_argument("--image-size", type=int, help="default: 224")
    settings = {
        key: value for key, value in vars(parser.parse_args(argv)).items() if value is not None
    }
    file, out = settings.pop("file"), settings.pop("out")

    from twoaspect_jax.weights.convert import convert
    from twoaspect_jax.weights.saved import write_model_folder
    from twoaspect_jax.weights.state_dict import read_state_dict

    with command_line():
        model = convert(read_state_dict(file), file, **settings)
        write_model_folder(model, out)
    if model.whole:
        print(f"Wrote a whole model to {out}. Use it as MODEL, or as --config.model.weights.")
    else:
        print(
            f"Wrote the {model.spec.backbone} backbone to {out}. Use it as --config.model.weights."
        )


if __name__ == "__main__":
    main()
