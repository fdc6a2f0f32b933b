"""Refusing, when a chain is built, two stages that cannot work together."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradtx._chain.program import Node, Program
from gradtx._chain.stage import Stage


class Where(enum.Flag):
    """Where another stage stands, as seen from one."""

    BEFORE = enum.auto()
    INSIDE = enum.auto()
    """Among the stages that it governs, or holds in groups."""
    AFTER = enum.auto()
    """Later, and not inside."""


class Conflict(NamedTuple):
    kind: type[Stage]
    where: Where
    clashes: Callable[[Any, Stage], bool]
    """Takes a stage of that kind, and another one that stands there."""
    message: str
    """With `{}` for the other stage."""


CONFLICTS: list[Conflict] = []
"""Filled by `_wrappers/conflicts.py`, which may name any stage."""


def check_conflicts(
    program: Program, before: Sequence[Node] = (), after: Sequence[Node] = ()
) -> None:
    for i, node in enumerate(program.nodes):
        around = {
            Where.BEFORE: [*before, *Program(program.nodes[:i]).everything()],
            Where.INSIDE: list(node.family())[1:],
            Where.AFTER: [*Program(program.nodes[i + 1 :]).everything(), *after],
        }
        for conflict in (x for x in CONFLICTS if isinstance(node.stage, x.kind)):
            for other in (x for where in conflict.where for x in around[where]):
                if conflict.clashes(node.stage, other.stage):
                    raise ValueError(f"{node.title}: {conflict.message.format(other.title)}")
        for inner in (*node.groups.values(), node.inner):
            check_conflicts(inner, [*around[Where.BEFORE], node], around[Where.AFTER])
