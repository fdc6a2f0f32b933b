"""Running a wrapper's stages only at some calls."""

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._backends.branch import Filled, if_due, made
from gradtx._backends.memory import on_device, to_memory_of
from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, Program, States
from gradtx._chain.traits import Trait
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import may_be_split, vary
from gradtx._storage.encoded import is_encoded
from gradtx._storage.leaf import Holds, Leaf, compute
from gradtx._storage.slots import materialize

# `if_due` takes more of Python's stack than a `cond`, too much for the deepest chain allowed.
_DEEP = 4

_Outputs = tuple[list[jax.Array | None], States, PyTree]


def run_if(
    due: jax.Array | None, inner: Inner, flow: Flow, used_up: PyTree = None
) -> tuple[list[Leaf], PyTree]:
    """Runs the stages only if `due`. Otherwise their state stays, and no parameter moves.

    Returns the leaves, and the arrays of `used_up`, which are zeros if the stages have run.
    """
    # Work that was deferred outside the branch must not end up inside it, except for decoding.
    done = {x.members: x for x in compute(x for x in flow.leaves if not is_encoded(x))}
    flow = flow.replace(leaves=tuple(done.get(leaf.members, leaf) for leaf in flow.leaves))
    program = inner.program
    # Applying inside the branch spares the other calls a pass over the parameters.
    holds = Holds.APPLIED if flow.may_apply else Holds.UPDATE
    unreduced = tuple(x for x in flow.scope.unreduced_axes if x not in program.replica_axes)

    def unchanged(leaf: Leaf) -> jax.Array | Filled:
        layout = leaf.layout
        if flow.may_apply:
            return numerics.cast(leaf.param, layout.dtype)
        zero = vary(jnp.asarray(numerics.no_change(layout.wide)), layout.axes + unreduced)
        return Filled(zero, layout.lead + layout.part)

    def output(leaf: Leaf) -> jax.Array | None:
        return made(unchanged(leaf)) if leaf.holds is Holds.ABSENT else leaf.output

    states = {name: inner.states[name] for name in program.state_names}

    def run() -> _Outputs:
        result, new = program.run(flow, states)
        leaves = [leaf.masked(flow.take_step) for leaf in result.leaves]
        leaves = compute(leaf.applied() if flow.may_apply else leaf for leaf in leaves)
        return list(map(output, leaves)), materialize(new), jax.tree.map(_cleared, used_up)

    idle = list(map(unchanged, flow.leaves)), program.idle(states), used_up
    inner_windows = sum(node.has(Trait.COMBINES_CALLS) for node in program.everything())
    if inner_windows > _DEEP and isinstance(due, jax.core.Tracer):
        outputs, new, used_up = lax.cond(due, run, lambda: made(idle))
    else:
        # On a mesh a branch takes less memory than a selection, unless it has arrays to clear.
        is_split = any(may_be_split(leaf.array) for leaf in flow.leaves if leaf.active)
        may_select = not flow.may_apply and _is_cheap(flow, program)
        may_select &= used_up is not None or not is_split
        outputs, new, used_up = if_due(due, run, idle, may_select)
    inner.states = inner.states | new
    pairs = zip(flow.leaves, outputs, strict=True)
    return [leaf.with_value(x, holds) for leaf, x in pairs], used_up


def _is_cheap(flow: Flow, program: Program) -> bool:
    """Whether the stages take little more than one pass over the device's own memory."""
    nodes = list(program.everything())
    moves_arrays = flow.scope.on_host or any(x.scope.on_host or x.averages_over for x in nodes)
    return not moves_arrays and all(node.stage.elementwise for node in nodes)


def _cleared(x: jax.Array) -> jax.Array:
    # XLA on a GPU would share a plain zero with the backward pass, as an array of this size.
    return to_memory_of(jnp.full_like(on_device(x), numerics.no_change(x.dtype)), x)
