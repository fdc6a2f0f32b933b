"""The slots of half-precision parameters, where Optax's state is shown."""

from typing import Any

import jax.numpy as jnp

from gradtx._chain.leaf_counts import COUNT
from gradtx._chain.plans import PlanEntry
from gradtx._chain.program import Program, States
from gradtx._spec.errors import Misuse
from gradtx._storage.slots import SlotPlan
from gradtx._wrappers.precision import MasterWeights


def slots_as_in_optax(program: Program, kept: States, plan: States) -> States:
    """Gives bfloat16 parameters bfloat16 slots, as Optax does, where those can be right.

    `kept` is the state, as far as Optax keeps it. Stochastic rounding needs the step count, and
    without it a slow average would stick. Float16 has too little range for any slot.
    """
    has_master = any(isinstance(node.stage, MasterWeights) for node in program.everything())

    def amend(program: Program, kept: States, plan: States) -> States:
        plan = dict(plan)
        for node in program.walk():
            own: Any = plan.get(node.name)
            if (theirs := kept.get(node.name)) is None:
                continue  # It is one of gradtx's own stages.
            if groups := node.groups:
                plan[node.name] = {k: amend(x, theirs[k], own[k]) for k, x in groups.items()}
            elif isinstance(own, dict) and node.stage.counted:
                if COUNT in own:
                    raise Misuse(
                        f"Optax's state for {node.title} has no room for the counts of "
                        "count_per_leaf. Use gradtx's own optimizer of that name in this chain."
                    )
                has_count = "count" in theirs
                plan[node.name] = {k: amend_slot(x, has_count, node.title) for k, x in own.items()}
        return plan

    def amend_slot(entry: PlanEntry, has_count: bool, title: str) -> Any:
        if not isinstance(entry, SlotPlan):
            return entry
        slot = entry.slot
        if not has_count and slot.dtype is None and any(x.format.lossy for _, x in entry.stores):
            raise Misuse(
                f"compress_state needs a step count, which Optax's state for {title} lacks. Use "
                "gradtx's own optimizer of that name in this chain."
            )
        if has_master or slot.exact or slot.dtype or not has_count:
            return entry
        stores = [
            (leaf, store.in_bfloat16() if leaf.layout.dtype == jnp.bfloat16 else store)
            for leaf, store in entry.stores
        ]
        return entry._replace(stores=stores)

    return amend(program, kept, plan)
