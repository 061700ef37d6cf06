"""What a device can do."""

from types import SimpleNamespace
from typing import Any

VOLTA, AMPERE = 7, 8  # NVIDIA's generations that brought tensor cores (V100, T4), and then bf16
PORTABLE = SimpleNamespace(platform="")  # stands for a device of which nothing is known


def nvidia_generation(device: Any) -> int:
    """0 for any other device."""
    major = str(getattr(device, "compute_capability", "")).split(".")[0]
    return int(major) if major.isdigit() else 0
