"""What a model predicts, and where each task sits in a row of labels or of outputs."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any

from twoaspect_jax.errors import UserError

FACE_SIZE = 112  # the side of an aligned crop, in pixels
FRAME_RATE = 30.0  # gaps between frames are counted at this rate

TASKS = ("va", "expression", "au")
VA_NAMES = ("valence", "arousal")
# A table of predictions begins and ends with these columns, so no label may be called so.
FACE_COLUMNS = ("source", "frame", "time", "face", "x", "y", "width", "height")
LANDMARKS = ("right_eye", "left_eye", "nose", "right_mouth", "left_mouth")  # the person's own right
POSE_COLUMNS = ("confidence", "roll", *(f"{name}_{axis}" for name in LANDMARKS for axis in "xy"))

LONGEST_NAME = 60
UNSAFE_IN_A_TABLE = re.compile(r'[,;"=@]| \+')
NUMBER = re.compile(r"[\d.]+(e[+-]?\d+)?", re.IGNORECASE)


@lru_cache(1024)  # it is asked of every row of a file
def name_key(name: str) -> str:
    """Two names are the same label if their keys are equal: "Very happy" and "very_happy"."""
    key = unicodedata.normalize("NFKC", name).casefold().replace(" ", "_")
    return re.sub(r"^au[_-]?0*(?=\d)", "au", key)


def match_names(wanted: Sequence[str], offered: Sequence[str]) -> dict[int, int]:
    """From a place in `wanted` to the place of the same name in `offered`, where it has one."""
    places = {name_key(name): place for place, name in enumerate(offered)}
    keys = enumerate(map(name_key, wanted))
    return {place: places[key] for place, key in keys if key in places}


@dataclass(frozen=True)
class LabelSet:
    """Named expressions, of which a face shows one; action units; and valence and arousal, or not.

    A row of labels holds valence, arousal, the expression's index and each AU, with NaN where one
    is missing. A row of outputs is the same with a number for each expression. A task that the set
    lacks has no column in either.
    """

    expressions: tuple[str, ...] = ()
    action_units: tuple[str, ...] = ()
    valence_arousal: bool = False

    def __post_init__(self) -> None:
        for field in ("expressions", "action_units"):
            names = getattr(self, field)
            if not isinstance(names, list | tuple):
                raise UserError(f"{field} is {names!r}; use a list of names.")
            for name in names:
                _check_name(name, field)
            object.__setattr__(self, field, tuple(names))  # a list could not be hashed
        if not isinstance(self.valence_arousal, bool):
            raise UserError(f"valence_arousal is {self.valence_arousal!r}; use true or false.")
        if len(self.expressions) == 1:
            raise UserError("There is one expression; name two or more, or none.")
        if not self.tasks:
            raise UserError("There is no label; give expressions, action_units or valence_arousal.")
        taken = {*FACE_COLUMNS, *POSE_COLUMNS, *VA_NAMES, "image", "expression"}
        for name in (*self._expression_columns, *self.action_units):
            if name_key(name) in taken:
                raise UserError(f"Two columns would be called {name!r}; rename one label.")
            taken.add(name_key(name))

    @classmethod
    def from_json(cls, content: Any) -> "LabelSet":
        keys = [field.name for field in fields(cls)]
        if not isinstance(content, dict) or not content.keys() <= set(keys):
            raise UserError(f"The labels must be an object with no keys but {', '.join(keys)}.")
        return cls(**content)

    @cached_property
    def tasks(self) -> tuple[str, ...]:
        return tuple(task for task in TASKS if self.names_of(task))

    def names_of(self, task: str) -> tuple[str, ...]:
        """One name for each of the task's outputs."""
        va = VA_NAMES if self.valence_arousal else ()
        return {"va": va, "expression": self.expressions, "au": self.action_units}[task]

    @cached_property
    def label_tasks(self) -> dict[str, str]:
        """Each label's task, in the order of a row of labels."""
        return {label: task for task in TASKS for label in self._labels_of(task)}

    @cached_property
    def label_names(self) -> tuple[str, ...]:
        return tuple(self.label_tasks)

    @cached_property
    def label_slices(self) -> dict[str, slice]:
        return _end_to_end({task: len(self._labels_of(task)) for task in TASKS})

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        """As a table of predictions heads them."""
        return *self.names_of("va"), *self._expression_columns, *self.action_units

    @cached_property
    def output_slices(self) -> dict[str, slice]:
        return _end_to_end({task: len(self.names_of(task)) for task in TASKS})

    @cached_property
    def output_labels(self) -> tuple[str, ...]:
        """The label that trains each output."""
        return *self.names_of("va"), *["expression"] * len(self.expressions), *self.action_units

    def split_outputs(self, outputs: Any) -> dict[str, Any]:
        """[..., outputs] as an array for each task that the set has."""
        return {task: outputs[..., self.output_slices[task]] for task in self.tasks}

    def in_words(self, labels: Collection[str]) -> str:
        """Some of its labels for a sentence: "valence, arousal, AUs"."""
        aus = set(self.action_units)
        if len(aus) > 1 and aus <= set(labels):
            labels = [*(name for name in labels if name not in aus), "AUs"]
        return ", ".join(labels) or "nothing"

    def _labels_of(self, task: str) -> tuple[str, ...]:
        if task == "expression" and self.expressions:
            return ("expression",)
        return self.names_of(task)

    @property
    def _expression_columns(self) -> list[str]:
        return [f"p_{name.lower().replace(' ', '_')}" for name in self.expressions]


def _check_name(name: object, field: str) -> None:
    """Names stand in CSV files beside numbers, and must stay text in a spreadsheet."""
    if not isinstance(name, str) or NUMBER.fullmatch(name):
        raise UserError(f'{field} has {name!r}; use names, such as "Happiness" or "AU12".')
    plain = name[:1].isalnum() and name.isprintable() and name == name.strip()
    if not plain or UNSAFE_IN_A_TABLE.search(name) or len(name) > LONGEST_NAME:
        raise UserError(
            f"{field} has {name[:LONGEST_NAME]!r}; begin a name with a letter or a digit, keep it "
            f'to {LONGEST_NAME} characters, and leave out , ; " = @ and spaces at its end or '
            "before a +."
        )


def _end_to_end(sizes: Mapping[str, int]) -> dict[str, slice]:
    slices, start = {}, 0
    for task, size in sizes.items():
        slices[task] = slice(start, start + size)
        start += size
    return slices


CHALLENGE = LabelSet(
    ("Neutral", "Anger", "Disgust", "Fear", "Happiness", "Sadness", "Surprise", "Other"),
    tuple(f"AU{number}" for number in (1, 2, 4, 6, 7, 10, 12, 15, 23, 24, 25, 26)),
    valence_arousal=True,
)
