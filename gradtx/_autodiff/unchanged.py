"""Finding the results of a function that are arrays it was given.

Flax's `scan` and `remat` return every variable of a module, changed or not. Reading such a result
would make the loop stack a second copy of the weights.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from gradtx._autodiff.loops import are_stacked
from gradtx._backends.jobs import is_staging
from gradtx._chain.plans import over_arrays
from gradtx._spec import compat, jaxprs
from gradtx._spec.arguments import PyTree


def without_copies(function: Callable[[], PyTree]) -> PyTree:
    """`function()`. Under `jit`, an array that only passes through it comes out as itself."""
    if not is_staging():
        return function()
    rebuilders = []

    def arrays_of_result() -> list[jax.Array]:
        rebuild, arrays = over_arrays(lambda result: result, function())
        rebuilders.append(rebuild)
        return arrays

    closed = jax.make_jaxpr(arrays_of_result)()
    results = jaxprs.evaluate(closed, [], jaxprs.bind)
    for i, source in enumerate(_sources(closed.jaxpr, closed.jaxpr.constvars)):
        if source is not None and isinstance(closed.consts[source], jax.Array):
            results[i] = closed.consts[source]
    return rebuilders[0](results)


def _sources(jaxpr: Any, inputs: list[Any]) -> list[int | None]:
    """For each output, the one of `inputs` that it is, if any."""
    found: dict[Any, int | None] = {variable: i for i, variable in enumerate(inputs)}

    def source_of(atom: Any) -> int | None:
        return None if isinstance(atom, Literal) else found.get(atom)

    for equation in jaxpr.eqns:
        for output, i in _passed_through(equation).items():
            found[equation.outvars[output]] = source_of(equation.invars[i])
    return [source_of(atom) for atom in jaxpr.outvars]


def _passed_through(equation: JaxprEqn) -> dict[int, int]:
    """For each output of a call or a `scan` that is one of its inputs, which."""
    is_scan = equation.primitive.name == "scan"
    if not (is_scan or jaxprs.is_call(equation)):
        return {}
    (body,) = compat.jaxprs_in_params(equation.params)
    if (len(equation.invars), len(equation.outvars)) != (len(body.invars), len(body.outvars)):
        return {}
    pairs = {o: i for o, i in enumerate(_sources(body, body.invars)) if i is not None}
    if not is_scan:
        return pairs

    # Its inputs are constants, carries and stacked arrays, and its outputs the last two kinds.
    stacked_in = are_stacked(equation.invars, body.invars)
    stacked_out = are_stacked(equation.outvars, body.outvars)
    constants = stacked_in.count(False) - stacked_out.count(False)
    return {
        o: i for o, i in pairs.items() if (stacked_in[i] if stacked_out[o] else i == constants + o)
    }
