"""Counting what a compiled program launches, from the text of its HLO."""

import collections
import math
import re

# These only name, group or direct other work.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "call"}
# On a GPU, the host reads a predicate back for the first two. The others transfer data.
_WAITS = ("conditional", "while", "infeed", "outfeed", "send", "recv", "copy-start")


def operations(hlo: str) -> collections.Counter[str]:
    """How often each opcode occurs outside fusions and reducers, over all branches."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))
    counts, pending = collections.Counter[str](), re.findall(r"^ENTRY %(\S+)", hlo, re.M)
    while pending:
        for line in bodies[pending.pop()].splitlines():
            if found := re.search(r" = .*? ([a-z][a-z-]*)\(", line):
                counts[found[1]] += 1
                if found[1] in ("call", "conditional", "while"):
                    pending += [name for name in re.findall(r"%([\w.-]+)", line) if name in bodies]
    return counts


def kernels(hlo: str) -> int:
    """Fusions, library calls and copies."""
    return sum(n for name, n in operations(hlo).items() if name not in (*_FREE, *_WAITS))


def host_waits(hlo: str) -> dict[str, int]:
    """The operations of a GPU program for which the host has to wait."""
    counts = operations(hlo)
    counts["callback"] = len(re.findall(r'custom_call_target="[^"]*callback', hlo))
    return {name: counts[name] for name in (*_WAITS, "callback") if counts[name]}


def bytes_moved(hlo: str) -> int:
    """What the kernels of a program without branches read and write, each array whole."""
    entry = hlo[hlo.index("\nENTRY ") :]
    lines = re.findall(r"%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)", entry)
    sizes = {name: _nbytes(types) for name, types, _, _ in lines}
    return sum(
        sizes[name] + sum(sizes[x] for x in re.findall(r"%([\w.-]+)", operands))
        for name, _, opcode, operands in lines
        if opcode not in _FREE
    )


def _nbytes(types: str) -> int:
    """Of the arrays in a text such as `(bf16[8,64]{1,0}, pred[])`. A `pred` has eight bits."""
    total = 0
    for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types):
        total += int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
    return total
