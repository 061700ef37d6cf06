"""Compiles the train step and inference for a GPU that is not there, and counts what they do.

The figures are counts, not timings. docs/performance.md has the method.
"""

import argparse
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import jax
from gpu import traffic
from gpu.programs import lower_inference, lower_train_step
from gpu.targets import GPU, GPUS, absent_devices
from jax.stages import Lowered

from twoaspect_jax.commands.options import local_path, positive
from twoaspect_jax.commands.setting_flags import parse_with_config
from twoaspect_jax.config import flatten
from twoaspect_jax.devices import choose_precision
from twoaspect_jax.errors import command_line
from twoaspect_jax.files import write_text
from twoaspect_jax.inference.predictor import choose_batch_size
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.settings import check_settings
from twoaspect_jax.training.start import choose_spec, load_pretrained

LAST_PASS = "sanitize-constant-names"
USABLE_SHARE = 0.75  # of a GPU's memory: what JAX takes by default


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s {h100,t4} --out DIR [--devices N] [--config CONFIG] [--config.SETTING=...]",
        description=__doc__,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("gpu", choices=GPUS)
    add("--out", type=local_path, required=True, metavar="DIR", help="for train.hlo and infer.hlo")
    add("--devices", type=positive, default=1, metavar="N", help="how many share a batch (1)")
    add("--top", type=positive, default=0, metavar="N", help="list the N that move the most")
    return parser


def optimise(lowered: Lowered) -> tuple[str, Any]:
    """The program's text, and its memory unless it has fused attention.

    cuDNN builds that kernel only with a driver. XLA asks for it after all its passes, and before it
    plans memory.
    """
    if "__cudnn$fmha" not in (text := lowered.as_text()) and "CustomSPMDPartitioning" not in text:
        compiled = lowered.compile()
        return compiled.as_text() or "", compiled.memory_analysis()
    dumps = f"*.after_{LAST_PASS}.*"
    with tempfile.TemporaryDirectory() as folder:
        try:
            lowered.compile({"xla_dump_to": folder, "xla_dump_hlo_pass_re": LAST_PASS})
        except jax.errors.JaxRuntimeError:
            if not any(Path(folder).glob(dumps)):  # it failed before that
                raise
        return max(Path(folder).glob(dumps)).read_text(), None


def describe_memory(memory: Any, gpu: GPU) -> str:
    if memory is None:
        return "unknown: fused attention is not planned without a driver"
    scratch = memory.temp_size_in_bytes
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes  # a step reuses its state's
    total, usable = memory.argument_size_in_bytes + scratch + results, USABLE_SHARE * gpu.memory
    verdict = "fits" if total <= usable else "DOES NOT FIT"
    return (
        f"{total / 1e9:.1f} GB, of which {scratch / 1e9:.1f} GB is scratch; "
        f"{verdict} in the {usable / 1e9:.1f} GB that JAX takes"
    )


def describe(program: str, memory: Any, gpu: GPU, top: int) -> list[str]:
    """For one of the devices."""
    kernels = traffic.kernels(program)
    lines = [
        f"kernels      {len(kernels):,}",
        f"bytes moved  {sum(kernel.bytes_moved for kernel in kernels) / 1e9:.1f} GB",
        f"memory       {describe_memory(memory, gpu)}",
        f"collectives  {sum(kernel.is_collective for kernel in kernels)}",
    ]
    counts, moved = Counter(kernel.kind for kernel in kernels), Counter[str]()
    for kernel in kernels:
        moved[kernel.kind] += kernel.bytes_moved
    for kind, amount in moved.most_common(top):
        lines.append(f"{amount / 1e9:6.2f} GB {counts[kind]:5} x {kind}")
    for kernel in sorted(kernels, reverse=True)[:top]:
        lines.append(f"{kernel.bytes_moved / 1e9:6.2f} GB {kernel.kind} {kernel.origin}")
    return lines


def main(argv: list[str] | None = None) -> None:
    # The plugin must not look for a driver, nor the compiler time kernels on a device.
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
    with command_line():
        arguments, config = parse_with_config(make_parser(), argv, default="mtl")
        check_settings(flatten(config), arguments.devices)
        if config.model.weights == "default":
            config.model.weights = "none"  # the same shapes, without a download
        gpu = GPUS[arguments.gpu]
        devices = absent_devices(gpu, arguments.devices)
        spec = choose_spec(config, CHALLENGE, load_pretrained(config))
        arguments.out.mkdir(parents=True, exist_ok=True)
        dtype = choose_precision(config.train.precision, devices[0])
        at_once = choose_batch_size(config.eval.batch_size, devices, spec.image_size)
        programs = {
            "train": (lower_train_step, config.train.batch_size),
            "infer": (lower_inference, at_once),
        }
        for name, (lower, frames) in programs.items():
            program, memory = optimise(lower(spec, config, devices))
            write_text(path := arguments.out / f"{name}.hlo", program)
            print(f"{path}: {frames} frames in {dtype} on {len(devices)} x {gpu.name}; for each:")
            for line in describe(program, memory, gpu, arguments.top):
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
