"""For fine-tuning onto other labels: each output whose name is in both sets keeps its weights."""

import dataclasses

import numpy as np

from twoaspect_jax.labels import LabelSet, match_names
from twoaspect_jax.model.assembly import Weights
from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.weights.saved import SavedModel

# The arrays that have an entry for each of a task's outputs, and along which axis.
BY_OUTPUT = {
    "classifiers/expression/kernel": ("expression", 1),
    "classifiers/expression/bias": ("expression", 0),
    "classifiers/au/kernel": ("au", 0),
    "classifiers/au/bias": ("au", 0),
    "fusion/tasks/au/queries": ("au", 0),
    "forward_memory/log_span/au": ("au", 0),
    "backward_memory/log_span/au": ("au", 0),
}


def relabel_spec(spec: ModelSpec, label_set: LabelSet) -> ModelSpec:
    """With SMM, an AU stays on its token, and a new one takes the first that is free."""
    if label_set == spec.label_set:
        return spec
    relabelled = dataclasses.replace(spec, label_set=label_set, au_tokens=())
    if spec.interaction != "smm":
        return relabelled
    old_tokens = spec.au_tokens or range(spec.regions)
    matches = match_names(label_set.action_units, spec.label_set.action_units)
    kept = {new: old_tokens[old] for new, old in matches.items()}
    free = (token for token in range(spec.regions) if token not in kept.values())
    tokens = [kept[au] if au in kept else next(free) for au in range(len(label_set.action_units))]
    return dataclasses.replace(relabelled, au_tokens=tuple(tokens))


def relabel_weights(saved: SavedModel, label_set: LabelSet, fresh: Weights) -> Weights:
    """The arrays of BY_OUTPUT among `fresh` ones, with the saved entries whose names match."""
    relabelled = {}
    for name, (task, axis) in BY_OUTPUT.items():
        if name in fresh and name in saved.weights:
            matches = match_names(label_set.names_of(task), saved.spec.label_set.names_of(task))
            array = np.array(fresh[name])
            for new, old in matches.items():
                array.swapaxes(0, axis)[new] = saved.weights[name].take(old, axis)
            relabelled[name] = array
    return relabelled


def relabel_trained(saved: SavedModel, label_set: LabelSet) -> tuple[str, ...]:
    """The expression stays trained only if none of its classes is new."""
    names = label_set.label_names
    kept = [names[place] for place in match_names(names, saved.trained)]
    known = match_names(label_set.expressions, saved.spec.label_set.expressions)
    new_classes = len(known) < len(label_set.expressions)
    return tuple(name for name in kept if not (name == "expression" and new_classes))
