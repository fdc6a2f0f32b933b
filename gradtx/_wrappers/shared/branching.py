"""Running a wrapper's stages only at some calls."""

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, States
from gradtx._spec import numerics
from gradtx._spec.axes import vary
from gradtx._storage.leaf import Holds, Leaf, compute
from gradtx._storage.slots import materialize

_Outputs = tuple[list[jax.Array | None], States]


def run_if(due: jax.Array | None, inner: Inner, flow: Flow) -> list[Leaf]:
    """Runs the stages only if `due`. Otherwise they cost nothing, and no parameter moves."""
    # Work that was deferred outside the branch must not end up inside it.
    flow, program = flow.computed(), inner.program
    # Applying inside the branch spares the other calls a pass over the parameters.
    holds = Holds.APPLIED if flow.may_apply else Holds.UPDATE
    unreduced = tuple(x for x in flow.scope.unreduced_axes if x not in program.replica_axes)

    def unchanged(leaf: Leaf) -> jax.Array:
        layout = leaf.layout
        if flow.may_apply:
            return numerics.cast(leaf.param, layout.dtype)
        zeros = jnp.full(layout.lead + layout.part, numerics.no_change(layout.wide))
        return vary(zeros, layout.axes + unreduced)

    def run(states: States) -> _Outputs:
        result, states = program.run(flow, states)
        leaves = [leaf.masked(flow.take_step) for leaf in result.leaves]
        leaves = compute(leaf.applied() if flow.may_apply else leaf for leaf in leaves)
        outputs = [unchanged(x) if x.holds is Holds.ABSENT else x.output for x in leaves]
        return outputs, materialize(states)

    def wait(states: States) -> _Outputs:
        return list(map(unchanged, flow.leaves)), program.idle(states)

    states = {name: inner.states[name] for name in program.state_names}
    if isinstance(due, jax.core.Tracer):
        outputs, states = lax.cond(due, run, wait, states)
    else:  # An eager `cond` would be compiled at every call.
        outputs, states = (run if due else wait)(states)
    inner.states = inner.states | states
    return [leaf.with_value(x, holds) for leaf, x in zip(flow.leaves, outputs, strict=True)]
