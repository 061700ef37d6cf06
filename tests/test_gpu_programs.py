import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from gpu import traffic
from support import TESTS, optional, tiny_flags

from twoaspect_jax.model import kernels
from twoaspect_jax.model.layers import attention
from twoaspect_jax.model.precision import set_dtype

PROGRAM = """
%fused (a: f32[100,8], b: bf16[10]) -> f32[10] {
  %a = f32[100,8]{1,0} parameter(0)
  %b = bf16[10]{0} parameter(1)
  %row = f32[2,8]{1,0} slice(%a), slice={[0:2], [0:8]}
  %wide = f32[10]{0} convert(%b)
  %half = f32[5]{0} slice(%wide), slice={[0:5]}
  ROOT %sum = f32[10]{0} add(%row, %half)
}

ENTRY %main (x: f32[100,8], y: bf16[10]) -> f32[10] {
  %x = f32[100,8]{1,0} parameter(0)
  %y = bf16[10]{0} parameter(1)
  %loop_fusion.3 = f32[10]{0} fusion(%x, %y), kind=kLoop, calls=%fused
  %all-reduce-start.1 = (f32[10]{0}, pred[4]{0}) all-reduce-start(%loop_fusion.3, %loop_fusion.3)
  %barrier = (f32[100,8]{1,0}, bf16[10]{0}) opt-barrier(%x, %y)
  %copy.2 = bf16[10]{0} copy(%barrier#1)
  ROOT %all-reduce-done.1 = f32[10]{0} all-reduce-done(%all-reduce-start.1)
}
"""


def test_the_counter_reads_slices_and_repeated_operands_once():
    found = [(k.kind, k.bytes_moved, k.is_collective) for k in traffic.kernels(PROGRAM)]
    assert found == [
        ("loop_fusion", 40 + 64 + 10, False),
        ("all-reduce-start", 44 + 40, True),
        ("copy", 20 + 20, False),
    ]


def products_of_float32(program):
    """Judged by their operands, since a product of half ones may add up in float32."""
    for body in traffic.computations(program).values():
        shapes = {instruction.name: instruction.shape for instruction in body}
        for _, _, operation, operands, line in body:
            is_product = operation == "dot" or '_target="__cublas' in line
            if is_product and shapes[traffic.NAME.findall(operands)[0]].startswith("f32"):
                yield line


@pytest.mark.parametrize(("gpu", "half"), [("h100", "bf16"), ("t4", "f16")])
@pytest.mark.slow
def test_a_small_model_compiles_for_two_gpus(tmp_path, gpu, half):
    optional("jax_plugins")  # the cuda extra
    tool = [sys.executable, TESTS.parent / "tools" / "compile_for_gpu.py"]
    command = [
        *tool,
        gpu,
        "--devices=2",
        f"--out={tmp_path}",
        *tiny_flags("", train__precision="auto"),
    ]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    in_training, in_inference = map(int, re.findall(r"collectives +(\d+)", printed))
    assert in_training > 0 and in_inference == 0 and printed.count("; fits in") == 2
    for name, frames in (("train", 8), ("infer", 16)):  # each device's half
        program = (tmp_path / f"{name}.hlo").read_text()
        convolution = r"( convolution\(|__cudnn\$conv)"  # in a fusion, or before JAX 0.12.2 a call
        assert re.search(rf"= \(?{half}\[{frames},.*{convolution}", program)
        in_float32 = list(products_of_float32(program))
        assert in_float32 and all("highest" in line.lower() for line in in_float32)


def test_attention_and_its_gradient_go_to_cudnn_where_the_gpu_has_it():
    optional("jax_plugins")
    layer = nnx.eval_shape(lambda: attention(2, 16, rngs=nnx.Rngs(0)))
    set_dtype(layer, jnp.bfloat16)
    tokens = jax.ShapeDtypeStruct((2, 5, 16), jnp.bfloat16)  # odd, as with a class token

    def traced(capability):
        def loss(layer, x):
            kernels.install(layer, SimpleNamespace(platform="gpu", compute_capability=capability))
            return layer(x).sum()

        return str(jax.make_jaxpr(jax.grad(loss))(layer, tokens))

    assert "dot_product_attention_bwd" in traced("8.0")
    assert "dot_product_attention_" not in traced("7.5")
