"""The range of an injected hyperparameter, as far as a state without its optimizer shows it."""

import functools
import inspect
import re
from collections.abc import Collection
from typing import Any

from gradtx._spec.arguments import Number, kind_of
from gradtx._spec.values import CONSTRUCTORS, declared


def check_range(
    name: str, value: float, injected: Collection[str], stages: Collection[Any]
) -> None:
    """Refuses a value that no constructor which could have built these stages would take.

    Args:
        injected: The names of all the hyperparameters that are kept with this one.
        stages: The names of the stages in the same chain.
    """
    errors = []
    for constructor in _candidates(name, set(injected), stages):
        try:
            _numbers(constructor)[name].check(value, f"set_hyperparams: `{name}`")
            return
        except ValueError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _candidates(name: str, injected: set[str], stages: Collection[Any]) -> list[str]:
    """The constructors with this argument that the state points to most clearly."""
    having = [x for x in CONSTRUCTORS if name in _numbers(x)]
    in_chain = {re.sub(r"_\d+$", "", str(stage)) for stage in stages}
    named = [x for x in having if x in in_chain or name == "learning_rate"]
    fitting = [x for x in having if injected <= set(_numbers(x))]
    complete = [x for x in fitting if _never_none(x) <= injected]
    # `named_chain` hides the stages' names, and a user's own constructor fits none of ours.
    return [x for x in fitting if x in named] or complete or fitting or named


def _never_none(constructor: str) -> set[str]:
    """The arguments that are injected, whether or not they are given, unless they are static."""
    parameters = inspect.signature(CONSTRUCTORS[constructor]).parameters
    return {name for name in _numbers(constructor) if parameters[name].default is not None}


@functools.cache
def _numbers(constructor: str) -> dict[str, Number]:
    """A constructor's arguments that can be injected."""
    kinds = {name: kind_of(x) for name, x in declared(CONSTRUCTORS[constructor]).items()}
    return {name: x for name, x in kinds.items() if isinstance(x, Number) and x.schedulable}
