"""Work that is due only at some calls, and that overwrites its arrays in place.

XLA on a GPU copies every array that passes through a `cond`, which for an optimizer doubles the
parameters and the slots. So there the work is a loop of no trips or one, which copies nothing.
Elsewhere it is a `cond`: the CPU's compiler would move work out of the loop, to run at every call.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from gradtx._spec import compat
from gradtx._spec.arguments import PyTree

Arrays = list[Any]
Work = Callable[[Arrays, Arrays], Arrays]
"""From the arrays that it overwrites and those that it only reads, to the new ones."""


def if_due(due: jax.Array | None, function: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`function()` if `due`, and else `otherwise`, which has the same structure and types.

    Each result takes the place of its array in `otherwise`, which `function` may read.
    """
    if not isinstance(due, jax.core.Tracer):  # An eager branch would be compiled at every call.
        return function() if due else otherwise
    structure: Any
    old, structure = jax.tree.flatten(otherwise)
    traced = jax.make_jaxpr(lambda: structure.flatten_up_to(function()))()
    # A loop must read its own carry. If it read the old array too, that would have to be copied.
    place_of = {id(x): i for i, x in enumerate(old)}
    places = [place_of.get(id(x)) for x in traced.consts]
    read = [x for x, place in zip(traced.consts, places, strict=True) if place is None]
    body = traced.jaxpr

    def work(old: Arrays, read: Arrays) -> Arrays:
        others = iter(read)
        constants = [next(others) if place is None else old[place] for place in places]
        return jax.core.eval_jaxpr(body, constants)

    if any(map(compat.has_effects, body.eqns)):  # Not all effects may have a custom derivative.
        return structure.unflatten(_as_cond(work, due, old, read))
    return structure.unflatten(_in_place(jax.jit(work), due, old, read))


def _as_cond(work: Work, due: jax.Array, old: Arrays, read: Arrays) -> Arrays:
    return lax.cond(due, work, lambda old, read: old, old, read)


def _as_loop(work: Work, due: jax.Array, old: Arrays, read: Arrays) -> Arrays:
    def trip(carry: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
        return ~carry[0], work(carry[1], read)

    return lax.while_loop(lambda carry: carry[0], trip, (due, old))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_place(work: Work, due: jax.Array, old: Arrays, read: Arrays) -> Arrays:
    loop, cond = functools.partial(_as_loop, work), functools.partial(_as_cond, work)
    return lax.platform_dependent(due, old, read, cuda=loop, rocm=loop, default=cond)


@functools.partial(_in_place.defjvp, symbolic_zeros=True)
def _jvp(work: Work, primals: Any, tangents: Any) -> Any:
    """A loop has no reverse derivative, so this is the derivative of the `cond`."""
    structure: Any
    values, structure = jax.tree.flatten(primals)
    flat = enumerate(structure.flatten_up_to(tangents))
    moving = {i: tangent for i, tangent in flat if not isinstance(tangent, SymbolicZero)}

    def of_moving(changed: dict[int, Any]) -> Arrays:
        return _as_cond(work, *structure.unflatten(changed.get(i, x) for i, x in enumerate(values)))

    return jax.jvp(of_moving, [{i: values[i] for i in moving}], [moving])
