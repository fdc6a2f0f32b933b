"""Work on a rule's slots that is due only at some steps, in one branch for all the leaves."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from gradtx._backends.branch import if_due
from gradtx._chain.flow import Flow
from gradtx._chain.leaf_counts import LeafCounts
from gradtx._chain.operation import Scalars
from gradtx._chain.program import States
from gradtx._chain.runner import RuleRunner
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import materialize

if TYPE_CHECKING:
    from gradtx._chain.rule import Rule


def run_if_due(
    rule: "Rule",
    due: jax.Array,
    flow: Flow,
    state: States,
    scalars: Scalars,
    counts: LeafCounts | None,
) -> States:
    """The state after `rule`, if that is due. On a GPU, the host waits for every branch."""

    def without_gradient(leaf: Leaf) -> Leaf:
        zeros = jnp.zeros(leaf.layout.lead + leaf.layout.part, leaf.layout.wide)
        return leaf.with_value(zeros)

    def update(slots: States) -> States:
        own = flow.with_leaves(map(without_gradient, flow.active))
        runner = RuleRunner(rule, own, state | slots, rule.routes(flow.shown), counts)
        runner.apply(scalars)
        return materialize(runner.trees)

    slots = {name: state[name] for name in rule.slots()}
    due = due if flow.take_step is None else due & flow.take_step
    return state | if_due(due, lambda: update(slots), slots)
