"""Reads a PyTorch state dict, without running anything that its file holds."""

import re
from argparse import Namespace
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets NumPy hold a file's bfloat16 tensors)
import numpy as np
import safetensors
import safetensors.numpy

from twoaspect_jax.errors import UserError

Tensors = dict[str, np.ndarray]


def read_state_dict(path: Path) -> Tensors:
    if not path.is_file():
        raise UserError(f"{path} is not a file; name a .safetensors, .pth or .ckpt file.")
    try:
        safe = path.suffix.lower() == ".safetensors"
        tensors = safetensors.numpy.load_file(path) if safe else _read_pickle(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}); fetch it again.") from None
    return {key.removeprefix("module."): value for key, value in tensors.items()}  # DataParallel's


def _read_pickle(path: Path) -> Tensors:
    try:
        import torch
    except ImportError:
        raise UserError(f"{path} needs PyTorch to open; install the `torch` extra.") from None
    try:
        with torch.serialization.safe_globals([Namespace]):  # MAE's checkpoints keep their flags
            content = torch.load(path, map_location="cpu", weights_only=True)
        tensors = content.get("state_dict", content.get("model", content))
        return {key: value.detach().float().numpy() for key, value in tensors.items()}
    except Exception as error:  # a bad pickle can raise anything
        cause = re.search(r"Unsupported global: GLOBAL \S+", str(error))
        raise UserError(
            f"{path} is damaged, or holds more than tensors "
            f"({cause[0] if cause else type(error).__name__}). "
            "It is only ever opened with weights_only=True; save its state dict alone."
        ) from None
