"""Chooses what validation gets, so that no person is in both splits, as far as is known."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from twoaspect_jax.data.images import decode
from twoaspect_jax.inference.appearance import Look, difference
from twoaspect_jax.inference.tracking import SAME_IN_PLACE
from twoaspect_jax.progress import progress_bar

NEIGHBOURS = 6  # the likeliest others, with which each is compared
# The most alike of them counts up to this difference: joining two people costs less than a leak.
NEAREST = 0.22
BLOCK = 256


@dataclass(frozen=True)
class Take:
    """One person's faces from one file: a video of the data folder."""

    folder: str
    source: str
    person: str
    images: list[str]
    frames: list[tuple[int, float | None]]  # in the source: index and time
    labels: np.ndarray
    portrait: bytes


def people_of(takes: Sequence[Take]) -> np.ndarray:
    """A number for each. Those without a named person go by their file, and by their looks."""
    links, first_of = [], dict[tuple[bool, str], int]()
    for index, take in enumerate(takes):
        key = bool(take.person), take.person.casefold() or take.source
        links.append((first_of.setdefault(key, index), index))
    if not all(take.person for take in takes):
        links += [
            (a, b) for a, b in _lookalikes(takes) if not (takes[a].person and takes[b].person)
        ]
    graph = coo_array((np.ones(len(links)), np.array(links).T), shape=(len(takes), len(takes)))
    return connected_components(graph, directed=False)[1]


def _lookalikes(takes: Sequence[Take]) -> list[tuple[int, int]]:
    def look(index: int) -> Look:
        return Look.of(decode(takes[index].portrait))

    outlines, pairs = np.array([look(index).outline for index in range(len(takes))]), []
    for index in progress_bar("Comparing", "faces", range(len(takes))):
        if index % BLOCK == 0:
            likeness = outlines[index : index + BLOCK] @ outlines.T
        count, own = min(NEIGHBOURS + 1, len(takes)), look(index)
        others = np.argpartition(-likeness[index % BLOCK], count - 1)[:count].tolist()
        compared = sorted((difference(own, look(o)), o) for o in others if o != index)
        for rank, (change, other) in enumerate(compared):
            if change < (SAME_IN_PLACE if rank else NEAREST):
                pairs.append((index, other))
    return pairs


def choose_validation(counts: np.ndarray, share: float) -> np.ndarray:
    """Of people, by their [people, classes] faces. Training keeps some of every class."""
    totals = counts.sum(axis=0)
    held, chosen = np.zeros(len(totals)), np.zeros(len(counts), bool)

    def miss(held: np.ndarray) -> float:
        if (held == totals)[totals > 0].any():
            return np.inf
        fractions = held / totals.clip(1)
        return float(((fractions - share) ** 2).sum() + (held == 0)[totals > 0].sum())

    order = np.random.default_rng(0).permutation(len(counts))
    large = (counts > 2 * share * totals).any(axis=1)
    for person in sorted(order, key=lambda person: large[person] * counts[person].sum()):
        if miss(held + counts[person]) < miss(held):
            held, chosen[person] = held + counts[person], True
    return chosen
