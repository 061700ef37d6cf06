"""Where the weights after the backbone sit in the authors' and SMM-EmotionNet's state dicts."""

from dataclasses import dataclass

import numpy as np

from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.weights.state_dict import Translation

TASK_KEYS = {"va": "VA", "expression": "EXPR", "au": "AU"}


@dataclass(frozen=True)
class Layout:
    """The names in which the two groups' state dicts differ."""

    backbone: str
    prefix: str  # of the regions and the Transformer blocks
    blocks: tuple[str, ...]
    classifiers: dict[str, str]
    fixed_mu: dict[str, float] | None = None  # where smoothing was not trained


TWO_ASPECT = Layout("feature_extractor", "EmotionNet.", ("AU_MHA", "other_MHA"), TASK_KEYS)
SMM_EMOTIONNET = Layout(
    backbone="backbone_CNN",
    prefix="",
    blocks=("MHA",),
    classifiers={"au": "0", "expression": "1", "va": "2"},
    fixed_mu={"va": 9, "expression": 9, "au": 7},
)


def head(t: Translation, spec: ModelSpec, layout: Layout) -> None:
    _region_attention(t, layout.prefix, spec.regions)
    _region_encoders(t, [f"{layout.prefix}AU_Metric_Modules.{u}" for u in range(spec.regions)])
    used_blocks = 2 if spec.interaction == "double" else 1
    for index, block in enumerate(layout.blocks[:used_blocks]):
        _encoder_block(t, f"perspectives/blocks/{index}", layout.prefix + block, spec.region_width)
    if spec.interaction == "smm":
        matrices = [f"transformation_matrices.{u}.weight" for u in range(spec.regions)]
        width = spec.region_width
        t.weights["fusion/kernel"] = np.stack([t.take(key, width, width).T for key in matrices])
    else:
        _task_queries(t)
    _classifiers(t, layout)
    _smoothing(t, layout)

    t.drop(r"pos_embedding|AU_attention_classification_module")
    # What is left of these belongs to a variant that was not asked for.
    t.drop(r"^((backward_)?temporal_u|init_state)\.(VA|EXPR|AU)$")
    t.drop(
        r"^(VA|EXPR|AU)_(q$|MHA\.)" if spec.interaction == "smm" else r"^transformation_matrices\."
    )
    if used_blocks == 1:
        t.drop(r"^EmotionNet\.other_MHA\.")


def _region_attention(t: Translation, prefix: str, regions: int) -> None:
    for ours, index in (("attention/gather", 0), ("attention/narrow", 3)):
        conv, norm = (f"{prefix}AU_attention_convs.{i}" for i in (index, index + 1))
        t.kernel(f"{ours}/kernel", f"{conv}.weight")
        t.batch_norm(f"{ours}/norm", [(f"{conv}.bias", norm)])
    t.linear("attention/score", f"{prefix}AU_attention_map_module.0", (regions, 1, 1))


def _region_encoders(t: Translation, encoders: list[str]) -> None:
    channels, *_, width = t.shapes["encoders/taps"]

    def stack(key: str, *shape: int) -> np.ndarray:
        return np.stack([t.take(f"{encoder}.{key}", *shape) for encoder in encoders])

    t.weights["encoders/taps"] = stack("Conv1.0.weight", width, channels, 3, 3).transpose(
        2, 3, 4, 0, 1
    )
    t.weights["encoders/mix"] = stack("Conv2.0.weight", width, width, 1, 1)[..., 0, 0].swapaxes(
        1, 2
    )
    t.weights["encoders/kernel"] = stack("fc.weight", width, width).swapaxes(1, 2)
    t.weights["encoders/bias"] = stack("fc.bias", width)
    for n in (1, 2):
        t.batch_norm(
            f"encoders/norm{n}", [(f"{e}.Conv{n}.0.bias", f"{e}.Conv{n}.1") for e in encoders]
        )


def _encoder_block(t: Translation, ours: str, theirs: str, width: int) -> None:
    kernels = np.split(t.take(f"{theirs}.self_attn.in_proj_weight", 3 * width, width), 3)
    biases = np.split(t.take(f"{theirs}.self_attn.in_proj_bias", 3 * width), 3)
    for part, kernel, bias in zip(("query", "key", "value"), kernels, biases, strict=True):
        t.put_linear(f"{ours}/attention/{part}", kernel, bias)
    t.linear(f"{ours}/attention/out", f"{theirs}.self_attn.out_proj")
    t.linear(f"{ours}/expand", f"{theirs}.linear1")
    t.linear(f"{ours}/shrink", f"{theirs}.linear2")
    for norm in ("norm1", "norm2"):
        t.layer_norm(f"{ours}/{norm}", f"{theirs}.{norm}")


def _task_queries(t: Translation) -> None:
    for task, key in TASK_KEYS.items():
        ours = f"fusion/tasks/{task}"
        t.copy(f"{ours}/queries", f"{key}_q", leading_ones=1)
        for part, name in {"query": "W_Q", "key": "W_K", "value": "W_V", "out": "linear"}.items():
            t.linear(f"{ours}/attention/{part}", f"{key}_MHA.{name}")
        t.layer_norm(f"{ours}/norm", f"{key}_MHA.layer_norm")


def _classifiers(t: Translation, layout: Layout) -> None:
    theirs = {task: f"emotion_classifiers.{key}" for task, key in layout.classifiers.items()}
    t.linear("classifiers/va", theirs["va"])
    t.linear("classifiers/expression", theirs["expression"])
    t.copy("classifiers/au_kernel", f"{theirs['au']}.fc.weight")
    t.copy("classifiers/au_bias", f"{theirs['au']}.fc.bias")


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
