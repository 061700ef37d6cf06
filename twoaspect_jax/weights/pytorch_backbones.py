"""Where each backbone's weights sit in torchvision's, timm's and transformers' state dicts."""

from collections.abc import Callable

from twoaspect_jax.model.dinov2 import PATCH
from twoaspect_jax.model.vgg import POOLED, STAGES
from twoaspect_jax.weights.state_dict import Translation


def inception(t: Translation, rename: Callable[[str], str] = str) -> None:
    """`rename` turns a torchvision layer's name into the one that the file uses."""
    for name in t.shapes:
        if name.startswith("backbone/") and name.endswith("/kernel"):
            ours = name.removesuffix("/kernel")
            layer, *branch = ours.split("/")[1:]
            theirs = ".".join([rename(layer), *branch])
            t.kernel(name, f"{theirs}.conv.weight")
            t.batch_norm(f"{ours}/norm", [(None, f"{theirs}.bn")])


def inception_alone(t: Translation) -> None:
    inception(t)
    t.drop(r"^(AuxLogits|Mixed_7[abc]|fc)\.")


def vgg16(t: Translation) -> None:
    layer = 0  # in `features`, which counts ReLUs and pools too
    for stage, widths in enumerate(STAGES):
        for index in range(len(widths) - 1):
            t.kernel(f"backbone/stages/{stage}/kernels/{index}", f"features.{layer}.weight")
            t.copy(f"backbone/stages/{stage}/biases/{index}", f"features.{layer}.bias")
            layer += 2
        layer += 1
    if t.has("classifier.0.weight"):  # torchvision's
        t.linear("backbone/fc1", "classifier.0")
        t.linear("backbone/fc2", "classifier.3")
    else:
        t.linear("backbone/fc1", "pre_logits.fc1", (512, POOLED, POOLED))
        t.linear("backbone/fc2", "pre_logits.fc2", (4096, 1, 1))
    t.drop(r"^(classifier\.6|head\.fc)\.")


def dinov2(t: Translation) -> None:
    (width,) = t.shapes["backbone/class_token"]
    embed = "embeddings.patch_embeddings.projection"
    kernel = t.take(f"{embed}.weight", width, 3, PATCH, PATCH).transpose(0, 2, 3, 1)
    t.put_linear("backbone/embed", kernel.reshape(width, -1), t.take(f"{embed}.bias", width))
    t.copy("backbone/class_token", "embeddings.cls_token", leading_ones=2)
    t.copy("backbone/positions", "embeddings.position_embeddings", leading_ones=1)
    t.layer_norm("backbone/norm", "layernorm")
    for index in range(sum(name.endswith("/scale1") for name in t.shapes)):
        ours, theirs = f"backbone/blocks/{index}", f"encoder.layer.{index}"
        for part in ("query", "key", "value"):
            t.linear(f"{ours}/attention/{part}", f"{theirs}.attention.attention.{part}")
        t.linear(f"{ours}/attention/out", f"{theirs}.attention.output.dense")
        gated = t.has(f"{theirs}.mlp.weights_in.weight")
        t.linear(f"{ours}/expand", f"{theirs}.mlp.{'weights_in' if gated else 'fc1'}")
        t.linear(f"{ours}/shrink", f"{theirs}.mlp.{'weights_out' if gated else 'fc2'}")
        for number in (1, 2):
            t.layer_norm(f"{ours}/norm{number}", f"{theirs}.norm{number}")
            t.copy(f"{ours}/scale{number}", f"{theirs}.layer_scale{number}.lambda1")
    t.drop(r"^embeddings\.mask_token$")
