"""Keeping the slots of later stages in host memory."""

from collections.abc import Sequence

import jax

from gradtx._backends.donation import checking_donation
from gradtx._backends.memory import in_host_memory
from gradtx._backends.streaming import Streaming
from gradtx._chain.flow import Flow, Scope
from gradtx._chain.plans import Opaque, PlanEntry, map_plan
from gradtx._chain.program import Inner, Program, State, States
from gradtx._chain.stage import Wrapper
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec import compat
from gradtx._spec.errors import quoted, warn
from gradtx._spec.values import constructor
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import SlotPlan


class OffloadState(Wrapper):
    stateless = True
    reads_updates = False

    def configure(self, scope: Scope) -> Scope:
        return scope._replace(on_host=True)

    def plan_for(self, flow: Flow, inner: Program) -> States:
        compat.require_host_memory("offload_state()")
        if inner.has(Trait.FOREIGN):
            _warn_of_foreign_state(flow, inner)
        return {}

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        compat.require_host_memory("offload_state()")
        _warn_if_on_device(flow, inner)
        _check_donation(inner)
        return inner(flow.through(Streaming)), state


def _check_donation(inner: Inner) -> None:
    """Has the program that this step is traced into checked when it is lowered."""
    for name in inner.program.state_names:
        arrays, structure = jax.tree.flatten(inner.states[name])
        for i, x in enumerate(arrays):
            if isinstance(x, jax.core.Tracer) and in_host_memory(x):
                arrays[i] = checking_donation(x, inner.node.title)
                inner.states = inner.states | {name: jax.tree.unflatten(structure, arrays)}
                return


def _warn_of_foreign_state(flow: Flow, inner: Program) -> None:
    def has_foreign_arrays(entry: PlanEntry) -> bool:
        shapes = entry.shapes(flow.tree) if isinstance(entry, Opaque) else None
        return any(getattr(x, "shape", ()) for x in jax.tree.leaves(shapes))

    found = map_plan(has_foreign_arrays, inner.plan(flow))
    if names := [name for name, own in found.items() if any(jax.tree.leaves(own))]:
        warn(
            f"offload_state: the foreign state in {quoted(names)} stays in device memory. Use "
            "gradtx's own stage in its place, or put it before offload_state()."
        )


def _warn_if_on_device(flow: Flow, inner: Inner) -> None:
    def has_slots(entry: PlanEntry) -> bool:
        return isinstance(entry, SlotPlan) and any(entry.is_on_host(x) for _, x in entry.stores)

    arrays = jax.tree.leaves([inner.states[name] for name in inner.program.state_names])
    if any(map(in_host_memory, arrays)):
        return
    if any(jax.tree.leaves(map_plan(has_slots, inner.program.plan(flow)))):
        warn(
            "offload_state: the slots that it was given are in device memory, and stay there. "
            "Start from `init` or `load_state`, and give `jit` the shardings from "
            "`state_shardings`. `pmap` cannot take arrays in host memory: use `shard_map`."
        )


@constructor
def offload_state() -> Transform:
    """Keeps the slots of the stages after it in host memory, and streams them through the device.

    That covers the slots of rules, of `master_weights` and of `accumulate`. Scalars stay on the
    device, and so does a foreign stage's state, with a warning. Results are the same as without
    it. Each step carries the slots to the device and back, a few leaves at a time, and a large
    stack of layers one layer at a time.

    `init`, `state_shardings` and `load_state` put the slots in "pinned_host" memory. `pmap` keeps
    all its arguments on the devices, so use `jit` or `shard_map`. The slots of a table with `Rows`
    travel whole, so such a table is best routed past this stage. It needs JAX 0.10.2 or later.

    Examples:
        >>> tx = gradtx.chain(gradtx.offload_state(), gradtx.adam(1e-3))
        >>> print(tx.init(jnp.ones(8))["adam"]["mu"].sharding.memory_kind)
        pinned_host
    """
    return OffloadState()
