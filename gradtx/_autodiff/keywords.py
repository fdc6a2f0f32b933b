"""Refusing a keyword of `value_and_step` that may be meant for the loss."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from gradtx._chain.program import Program
from gradtx._chain.traits import ANY_KEYWORD
from gradtx._spec.errors import Misuse


def check_keywords(
    loss_fn: Callable[..., Any], positional: int, program: Program, names: Iterable[str]
) -> None:
    """Keywords go to the optimizer, so this refuses any that may be meant for the loss."""
    for name in names:
        free = _free_keywords(loss_fn, positional)
        is_read = name == "value" or name in program.keywords
        if name in free or (ANY_KEYWORD in free and not is_read):
            reason = f"the loss takes `{name}=` and would not get it"
        elif not is_read and ANY_KEYWORD not in program.keywords:
            reason = f"no stage reads `{name}=`"
        else:
            continue
        raise Misuse(
            f"keywords go to the optimizer, but {reason}. Pass the loss's arguments by position, "
            "or wrap it in a function that sets them."
        )


def _free_keywords(function: Callable[..., Any], positional: int) -> set[str]:
    """The keywords that a function takes after so many positional arguments."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in callables have none.
        return set()
    return {
        ANY_KEYWORD if p.kind is p.VAR_KEYWORD else p.name
        for i, p in enumerate(parameters)
        if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
        or (p.kind is p.POSITIONAL_OR_KEYWORD and i >= positional)
    }
