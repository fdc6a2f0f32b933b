"""The dtypes of slots and updates for half-precision parameters, where Optax's state is shown."""

from typing import Any

import jax.numpy as jnp

from gradtx._chain.leaf_counts import COUNT
from gradtx._chain.program import Program, States
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import Tree, dtype_of, parameter_of, unbox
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


def widened_for_updates(grads: PyTree, state: Any, params: PyTree) -> tuple[PyTree, PyTree]:
    """Gradients and parameters from which the engine makes updates as wide as Optax's.

    Ours have the parameter's dtype. Optax's are as wide as the gradient and the slots too, and
    the next transform in its chain may count on that.
    """
    tree = Tree(grads if params is None else params)
    if not any(map(_is_narrow, tree.values)):
        return grads, params
    if params is None:
        slots, others = Tree(state), [None] * len(tree.values)
        for at, slot in zip(parameter_of(slots, tree), slots.values, strict=True):
            if at is not None and dtype_of(slot) is not None and not _is_narrow(slot):
                others[at] = slot
    else:
        others = list(map(unbox, tree.split(grads, "the gradients")))
    widened = tree.like(list(map(_as_wide_as, tree.values, others)))
    return (widened, None) if params is None else (grads, widened)


def _is_narrow(x: Any) -> bool:
    dtype = dtype_of(x)
    return dtype is not None and dtype != numerics.wide(dtype)


def _as_wide_as(x: Any, other: Any) -> Any:
    is_wider = hasattr(other, "dtype") and dtype_of(other) is not None and not _is_narrow(other)
    return x.astype(jnp.float32) if _is_narrow(x) and is_wider else x
