"""The slots and the updates of half-precision parameters, where Optax's state is shown."""

from typing import Any

import jax.numpy as jnp

from gradtx._chain.applying import note_rounded
from gradtx._chain.lanes import lanes_of
from gradtx._chain.leaf_counts import COUNT
from gradtx._chain.order import ends_in_step
from gradtx._chain.program import Program, States
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import Tree, dtype_of, is_narrow
from gradtx._storage.landing import add_stochastically, update_towards
from gradtx._storage.rounding import with_tangent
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
            if groups := node.stage.groups():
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

    def amend_slot(entry: Any, has_count: bool, title: str) -> Any:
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


def rounded_updates(program: Program, updates: PyTree, params: PyTree) -> PyTree:
    """The updates that Optax's code has made, changed so that plain addition loses no step."""
    tree, given = Tree(params), Tree(updates)
    if params is None or tree.structure != given.structure:
        return updates
    values = list(given.values)
    narrow = [at for at, x in enumerate(tree.values) if is_narrow_pair(x, values[at])]
    try:
        lanes = lanes_of(program, tree, narrow)
    except ValueError:  # Its masks need Optax's view of the tree, so no leaf's stages are known.
        return updates
    lanes = [lane for lane in lanes if ends_in_step(program, lane, tree)]
    for at in (at for lane in lanes for at in lane.positions):
        param, update = jnp.asarray(tree.values[at]), values[at]
        target, wide = add_stochastically(param, update), param.astype(jnp.float32)
        towards = update_towards(target, wide, None, update.dtype)
        values[at] = with_tangent(towards.astype(update.dtype), update)
        note_rounded(param, values[at])
    return given.like(values) if lanes else updates


def is_narrow_pair(param: Any, update: Any) -> bool:
    """Whether these are a narrow parameter, and a real update of its shape."""
    dtype = dtype_of(update) if hasattr(update, "shape") else None
    is_real = dtype is not None and dtype.kind != "c"
    return is_narrow(param) and is_real and update.shape == param.shape
