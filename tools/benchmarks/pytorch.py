"""PyTorch's side of each race. Its frames are on the device already, at 224 px and augmented."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from PIL import Image
from torchvision import transforms

from benchmarks import pytorch_model
from benchmarks.race import Job, peak_host_memory
from twoaspect_jax.model.spec import IMAGENET_MEAN, IMAGENET_STD

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Tuning:
    """The default is plain PyTorch."""

    tuned: bool = False  # channels-last, fused Adam, TF32 and cuDNN's search
    half: str = ""  # the type that autocast uses
    compile: str = ""  # torch.compile's mode

    def __str__(self) -> str:
        parts = "channels-last", self.half, self.compile and f"compile {self.compile}"
        return ", ".join(filter(None, parts)) if self.tuned else "plain"


def candidates(modes: Sequence[str]) -> list[Tuning]:
    """Emulated bf16 is many times slower than float32, which on a GPU is the slower one."""
    if DEVICE == "cuda":
        precisions = ["bfloat16" if torch.cuda.is_bf16_supported(False) else "float16"]
    else:
        precisions = ["", "bfloat16"] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else [""]
    return [Tuning(True, half, mode.replace("off", "")) for half in precisions for mode in modes]


def _set_up(backbone: str, frames: int, tuning: Tuning) -> tuple[Any, Any, Any]:
    model = pytorch_model.TwoAspect(backbone).to(DEVICE)
    images = torch.randn(frames, 3, 224, 224, device=DEVICE)
    if tuning.tuned:
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        model = model.to(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
    if tuning.compile:
        model.compile(mode=tuning.compile)
    half = getattr(torch, tuning.half or "bfloat16")
    return model, images, torch.autocast(DEVICE, half, enabled=bool(tuning.half))


def _job(run: Any, frames: int) -> Job:
    if DEVICE == "cuda":
        return Job(run, frames, torch.cuda.synchronize, torch.cuda.max_memory_allocated)
    return Job(run, frames, peak_memory=peak_host_memory)


def train(backbone: str, frames: int, tuning: Tuning) -> Job:
    model, images, autocast = _set_up(backbone, frames, tuning)
    labels = torch.randint(0, 2, (frames, 15), device=DEVICE).float()
    optimiser = torch.optim.Adam(model.parameters(), 1e-5, fused=tuning.tuned or None)

    def run() -> None:
        optimiser.zero_grad()
        with autocast:
            logits = model(images, min(frames, 64))
        pytorch_model.loss(logits, labels).backward()
        optimiser.step()

    return _job(run, frames)


def infer(backbone: str, frames: int, tuning: Tuning) -> Job:
    model, images, autocast = _set_up(backbone, frames, tuning)
    model.eval()
    if tuning.compile:  # lets the compiler fold batch norm and pack the weights, as ours does
        torch._inductor.config.freezing = True

    def run() -> None:
        with torch.no_grad(), autocast:
            model(images, min(frames, 64))

    return _job(run, frames)


def loader(root: Path, frames: int) -> Job:
    """The authors' way: PIL and torchvision on each frame, in the training process."""
    prepare = transforms.Compose(
        [
            transforms.Resize(228),
            transforms.RandomCrop(224),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    files = cycle(sorted(root.rglob("*.jpg")))

    def run() -> None:
        torch.stack([prepare(Image.open(f).convert("RGB")) for f in islice(files, frames)]).to(
            DEVICE
        )

    return _job(run, frames)
