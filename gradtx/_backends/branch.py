"""Work that is due only at some calls, and that overwrites its arrays in place.

XLA on a GPU copies every array that passes through a `cond`, which for an optimizer doubles the
parameters and the slots. So there the work is a loop of no trips or one, which copies nothing.
Elsewhere it is a `cond`: the CPU's compiler would move work out of the loop, to run at every call.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from gradtx._backends import hints
from gradtx._spec import compat
from gradtx._spec.arguments import PyTree

Arrays = list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Filled:
    """An array of one value. Made before it is needed, it would only take memory."""

    value: jax.Array
    shape: tuple[int, ...]

    def made(self) -> jax.Array:
        return lax.broadcast(self.value, self.shape)


def made(tree: PyTree) -> PyTree:
    """The tree with an array for each `Filled`."""
    return jax.tree.map(lambda x: x.made() if isinstance(x, Filled) else x, tree)


class _Branch(NamedTuple):
    work: Callable[[Arrays, Arrays], Arrays]
    """From the arrays that it overwrites and those that it only reads, to the new ones."""
    fills: tuple[tuple[int, ...], ...]
    """For each old array, the shape to broadcast it to. It is empty but for those `Filled`."""
    may_select: bool

    def idle(self, old: Arrays, read: Arrays) -> Arrays:
        pairs = zip(old, self.fills, strict=True)
        return [Filled(x, shape).made() if shape else x for x, shape in pairs]


def if_due(
    due: jax.Array | None,
    function: Callable[[], PyTree],
    otherwise: PyTree,
    may_select: bool = False,
) -> PyTree:
    """`function()` if `due`, and else `otherwise`, which has the same structure and types.

    Each result takes the place of its array in `otherwise`, which `function` may read.

    Args:
        may_select: A GPU does the work either way, and selects. A result in the place of a `Filled`
            then goes straight into its reader, where out of a branch it would take memory.
    """
    if not isinstance(due, jax.core.Tracer):  # An eager branch would be compiled at every call.
        return function() if due else made(otherwise)
    structure: Any
    old, structure = jax.tree.flatten(otherwise)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    if (found := jax.tree.structure(shapes)) != structure:
        raise TypeError(f"a branch must keep the state's structure, {structure}, but gave {found}.")
    # A loop must read its own carry. If it read the old array too, that would have to be copied.
    place_of = {id(x): i for i, x in enumerate(old)}
    places = [place_of.get(id(x)) for x in traced.consts]
    read = [x for x, place in zip(traced.consts, places, strict=True) if place is None]
    body = traced.jaxpr

    def work(old: Arrays, read: Arrays) -> Arrays:
        others = iter(read)
        constants = [next(others) if place is None else old[place] for place in places]
        return jax.core.eval_jaxpr(body, constants)

    fills = tuple(x.shape if isinstance(x, Filled) else () for x in old)
    old = [x.value if isinstance(x, Filled) else x for x in old]
    if any(map(compat.has_effects, body.eqns)):  # Not all effects may have a custom derivative.
        return structure.unflatten(_as_cond(_Branch(work, fills, False), due, old, read))
    branch = _Branch(jax.jit(work), fills, may_select)
    return structure.unflatten(_by_platform(branch, due, old, read))


def _as_cond(branch: _Branch, due: jax.Array, old: Arrays, read: Arrays) -> Arrays:
    return lax.cond(due, branch.work, branch.idle, old, read)


def _for_gpu(branch: _Branch, due: jax.Array, old: Arrays, read: Arrays) -> Arrays:
    if branch.may_select:
        both = zip(branch.work(old, read), branch.idle(old, read), strict=True)
        return [jnp.where(due, new, x) for new, x in both]

    def trip(carry: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
        return ~carry[0], branch.work(carry[1], read)

    # Filled any earlier, an array would be in memory together with the gradient.
    inputs = [x for x in read if x.ndim and jax.dtypes.issubdtype(x.dtype, jnp.number)]
    if any(branch.fills):
        due = hints.ready_after(inputs, due)
        pairs = zip(old, branch.fills, strict=True)
        old = [jnp.where(due, 0, x) if shape else x for x, shape in pairs]
    return lax.while_loop(lambda carry: carry[0], trip, (due, branch.idle(old, read)))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_platform(branch: _Branch, due: jax.Array, old: Arrays, read: Arrays) -> Arrays:
    gpu, cond = functools.partial(_for_gpu, branch), functools.partial(_as_cond, branch)
    return lax.platform_dependent(due, old, read, cuda=gpu, rocm=gpu, default=cond)


@functools.partial(_by_platform.defjvp, symbolic_zeros=True)
def _jvp(branch: _Branch, primals: Any, tangents: Any) -> Any:
    """A loop has no reverse derivative, so this is the derivative of the `cond`."""
    structure: Any
    values, structure = jax.tree.flatten(primals)
    flat = enumerate(structure.flatten_up_to(tangents))
    moving = {i: tangent for i, tangent in flat if not isinstance(tangent, SymbolicZero)}

    def of_moving(changed: dict[int, Any]) -> Arrays:
        arguments = structure.unflatten(changed.get(i, x) for i, x in enumerate(values))
        return _as_cond(branch, *arguments)

    return jax.jvp(of_moving, [{i: values[i] for i in moving}], [moving])
