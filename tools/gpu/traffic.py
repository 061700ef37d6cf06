"""Counts the kernels of an optimised GPU program, and the bytes that they read and write.

Each kernel is taken to read its operands once and to write its results once; an operand that a
fusion only slices counts as those slices. Caches, loop bodies and repeated reads are ignored.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

ARRAY = re.compile(r"\b(?:pred|(?:bf|[fsu])(\d+)\w*)\[([\d,]*)\]")
ELEMENT = re.compile(r"\(.*?\)|\w+\[[\d,]*\]")  # of a tuple
COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:,|$)")
NAME = re.compile(r"%([\w.#-]+)")  # x#1 is an element of the tuple x
FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
COLLECTIVES = ("all-", "collective", "reduce-scatter")


class Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    operands: str
    line: str


class Kernel(NamedTuple):
    bytes_moved: int
    kind: str
    origin: str  # its result's shape, and the JAX operation that it came from

    @property
    def is_collective(self) -> bool:
        return self.kind.startswith(COLLECTIVES)


def kernels(program: str) -> list[Kernel]:
    """From the text of a compiled function."""
    bodies = computations(program)
    sizes = {instruction.name: size(instruction.shape) for instruction in bodies["ENTRY"]}
    for name, shape, *_ in bodies["ENTRY"]:
        sizes |= {f"{name}#{i}": size(part) for i, part in enumerate(ELEMENT.findall(shape[1:]))}
    found = []
    for name, shape, operation, operands, line in bodies["ENTRY"]:
        if operation in FREE or operation.endswith("-done"):
            continue
        fused = re.search(r"calls=%([\w.-]+)", line)
        sliced = _sliced_reads(bodies[fused[1]]) if fused else {}
        reads = {
            operand: min(sizes.get(operand, 0), sliced.get(index, sizes.get(operand, 0)))
            for index, operand in enumerate(NAME.findall(operands))
        }
        source = re.search(r'op_name="([^"]*)"', line)
        origin = f"{shape[:60]} {source[1][-70:] if source else ''}"
        found.append(Kernel(sizes[name] + sum(reads.values()), name.rstrip(".0123456789"), origin))
    return found


def computations(program: str) -> dict[str, list[Instruction]]:
    """By name; the main one is "ENTRY"."""
    bodies: dict[str, list[Instruction]] = {}
    body: list[Instruction] = []
    for line in program.splitlines():
        if opening := COMPUTATION.match(line):
            body = bodies["ENTRY" if opening[1] else opening[2]] = []
        elif match := INSTRUCTION.match(line):
            body.append(Instruction(match[1], match[2], match[3], match[4], line))
    return bodies


def size(shape: str) -> int:
    """Bytes of an array or a tuple of them, such as bf16[256,12,12,768]."""
    return sum(
        int(bits or 8) // 8 * math.prod(int(side) for side in sides.split(",") if side)
        for bits, sides in ARRAY.findall(shape)
    )


def _sliced_reads(body: list[Instruction]) -> dict[int, int]:
    """Bytes read of each parameter whose only users are slices, by the parameter's number."""

    def readers(name: str) -> Iterator[Instruction]:
        """XLA moves a change of type before a slice, but converts only what the slice takes."""
        for user in body:
            if name in NAME.findall(user.operands):
                yield from readers(user.name) if user.operation == "convert" else [user]

    reads = {}
    for parameter in body:
        if parameter.operation == "parameter":
            users = list(readers(parameter.name))
            if users and all(user.operation == "slice" for user in users):
                element = parameter.shape.partition("[")[0]
                shapes = [re.sub(r"^\w+", element, user.shape) for user in users]
                reads[int(parameter.operands)] = sum(map(size, shapes))
    return reads
