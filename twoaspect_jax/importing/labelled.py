"""What is labelled in which file, however the user has said it."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.media import Clip
from twoaspect_jax.labels import LONGEST_NAME, NUMBER, LabelSet, name_key

WHICH_FACE = ("left", "right", "largest")


@dataclass(frozen=True, eq=False)
class Span:
    """One row of labels, for a part of a file or for all of it."""

    labels: tuple[float, ...]  # in the label set's order, NaN where missing
    origin: str = ""  # as "line 7"
    start: float = 0
    end: float = math.inf  # not included
    in_frames: bool = False  # or in seconds
    person: str = ""
    face: str = ""  # one of WHICH_FACE, or empty where there must be just one


class LeftOut(NamedTuple):
    source: str
    where: str
    reason: str
    frames: int = 0


@dataclass
class Labelled:
    label_set: LabelSet
    spans: dict[Clip, list[Span]]
    left_out: list[LeftOut] = field(default_factory=list)


def _as_meant(name: str) -> str:
    return " ".join(name.split()).removesuffix(".")


def class_names(given: Iterable[str]) -> dict[str, str]:
    """Each as a label may be called. Those that differ only in case, spaces or a stop are one."""
    names: dict[str, str] = {}
    first_of: dict[str, str] = {}
    for original in given:
        plain = "".join(letter if letter.isprintable() else " " for letter in _as_meant(original))
        name = " ".join(re.sub(r'[,;"=@]|(?<= )\+', " ", plain).split())
        if NUMBER.fullmatch(name) or not name[:1].isalnum():
            name = f"class {name.replace('+', 'plus ')}"
        name = name[:LONGEST_NAME].strip()
        first = first_of.setdefault(name_key(name), original)
        if name_key(_as_meant(first)) != name_key(_as_meant(original)):
            raise UserError(f"The classes {first!r} and {original!r} are too alike; rename one.")
        names[original] = names.get(first, name)
    return names
