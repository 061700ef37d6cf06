"""Where a whole model's weights sit in the authors' and SMM-EmotionNet's state dicts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.weights.translation import PYTORCH_NAMES, Translation

# A whole model keeps Inception's layers in a list, where they are known by position.
INCEPTION_LAYERS = (
    *("Conv2d_1a_3x3", "Conv2d_2a_3x3", "Conv2d_2b_3x3", "pool", "Conv2d_3b_1x1", "Conv2d_4a_3x3"),
    *("pool", "Mixed_5b", "Mixed_5c", "Mixed_5d", "Mixed_6a", "Mixed_6b", "Mixed_6c", "Mixed_6d"),
    "Mixed_6e",
)
TASK_KEYS = {"va": "VA", "expression": "EXPR", "au": "AU"}


@dataclass(frozen=True)
class Layout:
    """The names in which the two groups' state dicts differ."""

    backbone: str
    prefix: str  # of the regions and the Transformer blocks
    blocks: tuple[str, ...]
    classifiers: dict[str, str]
    settings: dict[str, Any]  # what the tensors do not tell
    fixed_mu: dict[str, float] | None = None  # where smoothing was not trained


TWO_ASPECT = Layout("feature_extractor", "EmotionNet.", ("AU_MHA", "other_MHA"), TASK_KEYS, {})
SMM_EMOTIONNET = Layout(
    backbone="backbone_CNN",
    prefix="",
    blocks=("MHA",),
    classifiers={"au": "0", "expression": "1", "va": "2"},
    settings={"interaction": "smm", "heads": 8, "image_size": 299, "initial_state": False},
    fixed_mu={"va": 9, "expression": 9, "au": 7},
)


def whole_model(t: Translation, spec: ModelSpec, layout: Layout) -> None:
    for index, layer in enumerate(INCEPTION_LAYERS):
        t.module(f"backbone/{layer}", f"{layout.backbone}.{index}")
    _region_attention(t, layout.prefix)
    _region_encoders(t, [f"{layout.prefix}AU_Metric_Modules.{u}" for u in range(spec.regions)])
    used_blocks = 2 if spec.interaction == "double" else 1
    for index, block in enumerate(layout.blocks[:used_blocks]):
        _encoder_block(t, f"perspectives/blocks/{index}", layout.prefix + block, spec.region_width)
    if spec.interaction == "smm":
        matrices = [f"transformation_matrices.{u}.weight" for u in range(spec.regions)]
        width = spec.region_width
        kernels = [t.take(key, width, width).T for key in matrices]
        t.weights["fusion/project/kernel"] = np.stack(kernels)
    else:
        _task_queries(t)
    _classifiers(t, layout)
    _smoothing(t, layout)

    t.drop(r"pos_embedding|AU_attention_classification_module")
    # What is left of these belongs to a variant that was not asked for.
    t.drop(r"^((backward_)?temporal_u|init_state)\.(VA|EXPR|AU)$")
    if spec.interaction == "smm":
        t.drop(r"^(VA|EXPR|AU)_(q$|MHA\.)")
    else:
        t.drop(r"^transformation_matrices\.")
    if used_blocks == 1:
        t.drop(r"^EmotionNet\.other_MHA\.")


def _region_attention(t: Translation, prefix: str) -> None:
    for ours, index in (("attention/gather", 0), ("attention/narrow", 3)):
        conv, norm = (f"{prefix}AU_attention_convs.{i}" for i in (index, index + 1))
        t.module(f"{ours}/conv", conv)
        _batch_norm(t, f"{ours}/bn", [(conv, norm)])
    t.module("attention/score", f"{prefix}AU_attention_map_module.0")


def _region_encoders(t: Translation, encoders: list[str]) -> None:
    channels, *_, width = t.shapes["encoders/taps"]

    def stack(key: str, *shape: int) -> np.ndarray:
        return np.stack([t.take(f"{encoder}.{key}", *shape) for encoder in encoders])

    taps = stack("Conv1.0.weight", width, channels, 3, 3)
    mix = stack("Conv2.0.weight", width, width, 1, 1)[..., 0, 0]
    t.weights["encoders/taps"] = taps.transpose(2, 3, 4, 0, 1)
    t.weights["encoders/mix/kernel"] = mix.swapaxes(1, 2)
    t.weights["encoders/fc/kernel"] = stack("fc.weight", width, width).swapaxes(1, 2)
    t.weights["encoders/fc/bias"] = stack("fc.bias", width)
    for n in (1, 2):
        pairs = [(f"{encoder}.Conv{n}.0", f"{encoder}.Conv{n}.1") for encoder in encoders]
        _batch_norm(t, f"encoders/norm{n}", pairs)


def _batch_norm(t: Translation, ours: str, pairs: list[tuple[str, str]]) -> None:
    """Joins norms end to end. Each is paired with the convolution whose bias joins its mean."""
    width = t.shapes[f"{ours}/scale"][0] // len(pairs)
    for name in ("scale", "bias", "mean", "var"):
        key = PYTORCH_NAMES.get(name, name)
        parts = [t.take(f"{norm}.{key}", width) for _, norm in pairs]
        t.weights[f"{ours}/{name}"] = np.concatenate(parts)
    biases = [t.take(f"{conv}.bias", width) for conv, _ in pairs]
    t.weights[f"{ours}/mean"] -= np.concatenate(biases)


def _encoder_block(t: Translation, ours: str, theirs: str, width: int) -> None:
    kernels = np.split(t.take(f"{theirs}.self_attn.in_proj_weight", 3 * width, width), 3)
    biases = np.split(t.take(f"{theirs}.self_attn.in_proj_bias", 3 * width), 3)
    for part, kernel, bias in zip(("query", "key", "value"), kernels, biases, strict=True):
        t.put(f"{ours}/attention/{part}/kernel", kernel.T)
        if part != "key":
            t.put(f"{ours}/attention/{part}/bias", bias)
    t.module(f"{ours}/attention/out", f"{theirs}.self_attn.out_proj")
    t.module(f"{ours}/expand", f"{theirs}.linear1")
    t.module(f"{ours}/shrink", f"{theirs}.linear2")
    for norm in ("norm1", "norm2"):
        t.module(f"{ours}/{norm}", f"{theirs}.{norm}")


def _task_queries(t: Translation) -> None:
    for task, key in TASK_KEYS.items():
        ours = f"fusion/tasks/{task}"
        t.copy(f"{ours}/queries", f"{key}_q")
        for part, name in {"query": "W_Q", "key": "W_K", "value": "W_V", "out": "linear"}.items():
            t.module(f"{ours}/attention/{part}", f"{key}_MHA.{name}")
        t.module(f"{ours}/norm", f"{key}_MHA.layer_norm")
        t.drop(rf"^{key}_MHA\.W_K\.bias$")


def _classifiers(t: Translation, layout: Layout) -> None:
    theirs = {task: f"emotion_classifiers.{key}" for task, key in layout.classifiers.items()}
    t.module("classifiers/va", theirs["va"])
    t.module("classifiers/expression", theirs["expression"])
    t.copy("classifiers/au/kernel", f"{theirs['au']}.fc.weight")
    t.copy("classifiers/au/bias", f"{theirs['au']}.fc.bias")


def _smoothing(t: Translation, layout: Layout) -> None:
    groups = {
        "forward_memory/mu": "temporal_u",
        "backward_memory/mu": "backward_temporal_u",
        "initial_state": "init_state",
    }
    for ours, theirs in groups.items():
        for task, key in TASK_KEYS.items():
            if f"{ours}/{task}" not in t.shapes:
                continue
            if layout.fixed_mu:
                t.weights[f"{ours}/{task}"] = np.array(layout.fixed_mu[task], np.float32)
            else:
                t.copy(f"{ours}/{task}", f"{theirs}.{key}")
