"""Gives each person in a video one id, by where their face is and how it looks.

docs/predicting.md has the measurements behind these limits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from twoaspect_jax.inference.appearance import Look, difference
from twoaspect_jax.inference.detection import Detection

MOMENT = 30  # frames at 30 a second: for so long, a face's last place says where it is
# Differences in look: for the same person anywhere, and in the same place; and for a new look.
SAME, SAME_IN_PLACE, NEW_LOOK = 0.12, 0.15, 0.08
# More is allowed, by frames since the last sighting, of a face that has shown LIVELY looks.
LIVELY, LIVELY_GAPS, LIVELY_DIFFERENCES = 4, (1, 3, 15), (0.15, 0.35, 0.5)
LOOK_INTERVAL = 3  # frames between checks for a new look
LOOKS_KEPT, LOOKS_COMPARED, PEOPLE_KEPT = 16, 8, 200


@dataclass(eq=False)
class _Person:
    id: int
    arrived: float
    clock: float
    face: Detection
    look: Look
    looks: list[Look] = field(default_factory=list)
    velocity: complex = 0
    displaced: bool = False  # whether someone else has been in their place since

    def distance(self, face: Detection, clock: float) -> float:
        """In face heights, from where they were or from where they were heading."""
        places = self.face.centre, self.face.centre + self.velocity * (clock - self.clock)
        heights = self.face.size.imag, face.size.imag
        moved = min(abs(face.centre - place) for place in places)
        return math.hypot(moved, heights[0] - heights[1]) / max(heights)

    def tolerance(self, clock: float) -> float:
        """For a face in their place that looks like no one who is known."""
        if self.displaced or len(self.looks) < LIVELY:
            return 0
        return float(np.interp(clock - self.clock, LIVELY_GAPS, LIVELY_DIFFERENCES))

    def remember(self, look: Look) -> None:
        """When there is no room, one of the two most alike goes."""
        self.looks.append(look)
        if len(self.looks) > LOOKS_KEPT:
            outlines = np.array([look.outline for look in self.looks])
            likeness = np.triu(outlines @ outlines.T + 1, 1)
            del self.looks[int(likeness.max(axis=1).argmax())]


class Tracker:
    def __init__(self) -> None:
        self._people: list[_Person] = []  # the last seen come last
        self._ids = count()
        self._clock = -math.inf

    def follow(self, faces: Sequence[Detection], looks: Sequence[Look], clock: float) -> list[int]:
        """An id for each of a frame's faces."""
        found: dict[int, _Person] = {}
        nearby = self._nearby(faces, looks, clock)
        for change, index, person in nearby:
            free = index not in found and person not in found.values()
            if free and change < (SAME if person.displaced else SAME_IN_PLACE):
                found[index] = person
        for index, look in enumerate(looks):
            if index not in found:
                absent = [person for person in self._people if person not in found.values()]
                if known := _recognise(look, absent):
                    found[index] = known
        sure = [faces[index] for index in found]
        for change, index, person in nearby:
            free = index not in found and person not in found.values()
            if free and (change < person.tolerance(clock) or _half_hidden(faces[index], sure)):
                found[index] = person

        people: list[_Person] = []
        for index, (face, look) in enumerate(zip(faces, looks, strict=True)):
            person = found.get(index) or _Person(next(self._ids), clock, clock, face, look)
            people.append(self._update(person, face, look, clock, [*found.values(), *people]))
        others = [p for p in self._people if p not in people and p not in found.values()]
        for person in others:
            person.displaced |= any(face.holds(person.face.centre) for face in faces)
        self._people, self._clock = others[-PEOPLE_KEPT:] + people, clock
        return [person.id for person in people]

    def _nearby(
        self, faces: Sequence[Detection], looks: Sequence[Look], clock: float
    ) -> list[tuple[float, int, _Person]]:
        """The difference, the face's index and the person, where they are near; best first."""
        pairs = []
        for person in self._people:
            if person.clock < min(self._clock, clock - MOMENT):
                continue
            for index, (face, look) in enumerate(zip(faces, looks, strict=True)):
                if (distance := person.distance(face, clock)) < 1:
                    change = difference(person.look, look)
                    pairs.append((change + distance / 10, (change, index, person)))
        return [pair for _, pair in sorted(pairs, key=lambda ranked: ranked[0])]

    def _update(
        self, person: _Person, face: Detection, look: Look, clock: float, present: list[_Person]
    ) -> _Person:
        if 0 < (gap := clock - person.clock) <= MOMENT:
            person.velocity = (person.velocity + (face.centre - person.face.centre) / gap) / 2
        due = clock // LOOK_INTERVAL > person.clock // LOOK_INTERVAL
        if not person.looks or (due and _least_difference(look, person.looks) > NEW_LOOK):
            # Someone who came back in profile, or behind a hand, is known only now.
            gone = [p for p in self._people if p.clock < person.arrived and p not in present]
            if person.looks and (known := _recognise(look, gone)):
                person = known
            person.remember(look)
        person.face, person.look, person.clock, person.displaced = face, look, clock, False
        return person


def _half_hidden(face: Detection, others: list[Detection]) -> bool:
    """As it may be, so near another head."""
    return any(abs(face.centre - other.centre) < 1.5 * other.size.imag for other in others)


def _least_difference(look: Look, looks: list[Look]) -> float:
    """From the newest of them, and from the likeliest if that is not near."""
    if (newest := difference(looks[-1], look)) <= NEW_LOOK:
        return newest
    return min(newest, difference(max(looks, key=lambda old: old.outline @ look.outline), look))


def _recognise(look: Look, people: list[_Person]) -> _Person | None:
    known = [(old, person) for person in people for old in person.looks]
    known.sort(key=lambda pair: -pair[0].outline @ look.outline)
    compared = [(difference(old, look), person) for old, person in known[:LOOKS_COMPARED]]
    change, person = min(compared, key=lambda pair: pair[0], default=(math.inf, None))
    return person if change < SAME else None
