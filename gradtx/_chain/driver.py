"""`init`, `update` and `step`: runs a program between the caller's trees."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.jobs import Backend
from gradtx._backends.memory import in_host_memory, on_device, sharding_in_memory_of, to_memory_of
from gradtx._backends.xla import Xla
from gradtx._chain.applying import note_rounded
from gradtx._chain.entry import check_call, check_keywords, enter
from gradtx._chain.flow import Flow
from gradtx._chain.lanes import Lane, lanes_of
from gradtx._chain.meshes import mesh_of, plan_shardings, sharding_on, with_auto_axes
from gradtx._chain.order import check_order, check_steps, ends_in_step
from gradtx._chain.plans import blank_flow, blank_state, build_state, for_one_replica, over_arrays
from gradtx._chain.program import Program, States
from gradtx._chain.roundings import roundings
from gradtx._chain.statistics import Call, call_between, given_statistics, update_to
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse
from gradtx._spec.rows import Rows
from gradtx._spec.trees import Tree, dtype_of, is_array, is_hole, is_mutable, unbox
from gradtx._storage.leaf import Holds, Leaf, compute
from gradtx._storage.slots import materialize, put

_Result = jax.Array | Rows | None


def init(
    program: Program, params: PyTree, amend: Callable[[States], States] | None = None
) -> States:
    """The first state. `amend` may change the formats in its plan."""
    params = _as_arrays(params)
    tree = Tree(params)
    flow = blank_flow(program, tree)
    plan = program.plan(flow, lambda node, seen: node.stage.check_start(seen))
    _checked_lanes(program, flow)
    plan = amend(plan) if amend else plan
    mesh = mesh_of(tree.values)

    def build(params: PyTree) -> States:
        return build_state(plan, Tree(params))

    if mesh is None or (mesh.manual_axes and not mesh.explicit_axes):
        return _committed(build_state(plan, tree), tree)
    shardings = plan_shardings(for_one_replica(plan), tree, mesh)
    if mesh.explicit_axes:
        return with_auto_axes(build, params, mesh, shardings)
    of_arrays, arrays = over_arrays(build, params)
    return jax.jit(of_arrays, out_shardings=shardings)(arrays)


def step(
    program: Program,
    grads: PyTree,
    state: States,
    params: PyTree,
    extra: Mapping[str, Any],
    backend: Backend | None = None,
) -> tuple[PyTree, States]:
    """Returns the new parameters and the new state."""
    ran = _run(program, grads, state, params, extra, _Wanted.PARAMS, backend or Xla(program.traces))
    pairs = zip(ran.results, ran.tree.values, strict=True)
    return ran.tree.updated(
        [x if new is None else to_memory_of(new, x) for new, x in pairs]
    ), ran.state


def update(
    program: Program,
    grads: PyTree,
    state: States,
    params: PyTree,
    extra: Mapping[str, Any],
    is_part: bool = False,
) -> tuple[PyTree, States]:
    """Returns the updates and the new state. Those of a part are never rounded to `params`."""
    wanted = _Wanted.RAW_UPDATES if is_part else _Wanted.UPDATES
    ran = _run(program, grads, state, params, extra, wanted, Xla(program.traces))
    for at in ran.rounded:
        note_rounded(ran.tree.values[at], ran.results[at])
    pairs = zip(ran.results, ran.tree.values, strict=True)
    return ran.tree.like([_no_update(x) if new is None else new for new, x in pairs]), ran.state


class _Wanted(enum.Enum):
    PARAMS = enum.auto()
    UPDATES = enum.auto()
    RAW_UPDATES = enum.auto()


class _Outcome(NamedTuple):
    tree: Tree
    """The caller's parameters, or gradients."""
    results: list[Any]
    """For each position the new parameter or the update, or `None` for no change."""
    state: States
    rounded: list[int]
    """The positions whose results have been rounded to their narrow parameters."""


def _run(
    program: Program,
    grads: PyTree,
    given_state: States,
    params: PyTree,
    extra: Mapping[str, Any],
    wanted: _Wanted,
    backend: Backend,
) -> _Outcome:
    keeps_state = not (given_state is None or is_hole(given_state)) or program.remembers
    state, apply = given_state if keeps_state else blank_state(program), wanted is _Wanted.PARAMS
    check_call(program, grads, state, params)
    if apply and params is None:
        raise Misuse("`step` needs `params`.")
    given = Tree(grads if params is None else params)
    params = _as_arrays(params)
    tree = given if params is None or params is given.source else Tree(params)
    rounded: list[int] = []

    def run_on_auto_axes(inside: tuple[Any, ...]) -> tuple[list[_Result], States]:
        backend.enter_auto_axes(mesh.abstract_mesh, args, inside)
        return run(inside)

    def run(args: tuple[Any, ...]) -> tuple[list[_Result], States]:
        grads, state, params, extra = args
        flow = enter(program, grads, state, params, backend)
        lanes = _checked_lanes(program, flow, apply)

        def is_whole() -> bool:
            """Whether the results are for the parameters, and not for more stages."""
            if wanted is not _Wanted.UPDATES:
                return apply
            return any(ends_in_step(program, lane, flow.tree) for lane in lanes)

        check_keywords(program, extra, flow.tree, is_whole)
        flow = flow.replace(extra=extra, may_apply=apply)
        if wanted is not _Wanted.RAW_UPDATES:
            found = roundings(program, flow, lanes, state if keeps_state else None, apply)
            flow = flow.replace(roundings=found)
            rounded.extend(found if flow.has_params else ())
        results, new_state = (_new_params if apply else _updates)(program, flow, dict(state))
        new_state = materialize(new_state)
        if (statistics := given_statistics(flow.tree, grads)) and is_whole():
            call = call_between(program, state, new_state)
            statistics = _overwritten(statistics, flow, call, apply)
        results |= statistics
        return [results.get(at) for at in range(len(tree.values))], new_state

    args, mesh = (grads, state, params, extra), mesh_of(tree.values)
    if mesh is not None and mesh.explicit_axes:
        sparse = [isinstance(unbox(g), Rows) for g in tree.split(grads, "the gradients")]
        like = [None if s and not apply else x for s, x in zip(sparse, tree.values, strict=True)]
        shardings = (
            [sharding_on(mesh, x) for x in like],
            jax.tree.map(lambda x: sharding_on(mesh, x), dict(state)),
        )
        results, state = with_auto_axes(run_on_auto_axes, args, mesh, shardings)
    else:
        results, state = run(args)
    return _Outcome(given, results, state if keeps_state else given_state, rounded)


def _new_params(program: Program, flow: Flow, state: States) -> tuple[dict[int, _Result], States]:
    flow, state = program.rewritten.run(flow, state)
    leaves = {x.members[0]: x for x in compute(leaf.applied() for leaf in flow.leaves)}
    return {at: _new_param(leaf, flow.tree.values[at]) for at, leaf in leaves.items()}, state


def _updates(program: Program, flow: Flow, state: States) -> tuple[dict[int, _Result], States]:
    dtypes = {leaf.members: _update_dtype(program, leaf) for leaf in flow.leaves}
    flow, state = program.rewritten.run(flow, state)
    leaves = compute(_narrowed(flow, leaf, dtypes[leaf.members]) for leaf in flow.leaves)
    return {leaf.members[0]: _update(leaf, dtypes[leaf.members]) for leaf in leaves}, state


def _overwritten(
    given: dict[int, jax.Array], flow: Flow, call: Call, apply: bool
) -> dict[int, jax.Array]:
    """The statistics' new values, or the updates that lead to them."""
    flow.require_params()
    old = {at: jnp.asarray(flow.tree.values[at]) for at in given}
    new = {at: call.overwritten(old[at], given[at]) for at in given}
    return new if apply else {at: update_to(new[at], old[at]) for at in given}


def _as_arrays(params: PyTree) -> PyTree:
    """The parameters as arrays in device memory."""
    if any(is_mutable(x) or in_host_memory(x) for x in jax.tree.leaves(params)):
        return jax.tree.map(lambda x: on_device(x[...] if is_mutable(x) else x), params)
    return params


def _checked_lanes(program: Program, flow: Flow, apply: bool = False) -> list[Lane]:
    lanes = lanes_of(program, flow.tree, [leaf.members[0] for leaf in flow.leaves])
    if not program.as_optax:
        check_order(program, lanes, flow.tree)
        if apply:
            check_steps(lanes, flow)
    return lanes


def _update_dtype(program: Program, entered: Leaf) -> np.dtype:
    """The parameter's. Optax keeps a wider gradient's, and its next transform may count on that."""
    layout = entered.layout
    is_dense = entered.active and entered.rows is None
    has_wide_gradient = is_dense and entered.array.dtype.itemsize >= 4
    return layout.wide if program.as_optax and has_wide_gradient else layout.dtype


def _narrowed(flow: Flow, leaf: Leaf, dtype: np.dtype) -> Leaf:
    is_rounded = flow.roundings.get(leaf.members[0]) is not None
    return flow.rounded(leaf, dtype) if is_rounded else leaf.narrowed(dtype)


def _new_param(leaf: Leaf, param: jax.Array) -> jax.Array | None:
    return None if leaf.holds is Holds.ABSENT else put(param, leaf.rows, leaf.array)


def _update(leaf: Leaf, dtype: np.dtype) -> _Result:
    update = numerics.cast(leaf.array, dtype) if leaf.active else None
    if leaf.rows is None:
        return update
    if update is None:
        update = jnp.full(leaf.rows.shape + leaf.layout.shape[1:], numerics.no_change(dtype))
    return Rows(leaf.rows, update)


def _no_update(x: Any) -> jax.Array | None:
    """What leaves `x` alone under anyone's `apply_updates`, Optax's included."""
    if not is_array(x) or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return None
    if x.dtype == jax.dtypes.float0:
        return jnp.zeros(x.shape, bool)  # Adding it promotes no integer.
    return jnp.zeros_like(x) if dtype_of(x) is None else jnp.full_like(x, -0.0)


def _committed(state: States, tree: Tree) -> States:
    """Commits the state to the device that the parameters are committed to, if there is one."""
    concrete = [x for x in tree.values if isinstance(x, jax.Array)]
    if any(isinstance(x, jax.core.Tracer) for x in concrete + jax.tree.leaves(state)):
        return state
    homes = {x.sharding for x in concrete if x.committed}
    if len(homes) != 1:
        return state
    home = homes.pop()
    return jax.device_put(state, jax.tree.map(lambda x: sharding_in_memory_of(home, x), state))
