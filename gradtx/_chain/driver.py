"""`init`, `update` and `step`: runs a program between the caller's trees."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.memory import beside, on_device, sharding_beside
from gradtx._chain.entry import check_call, check_keywords, check_trainable, enter
from gradtx._chain.meshes import mesh_of, plan_shardings, sharding_on, with_auto_axes
from gradtx._chain.parameters import as_stages_need
from gradtx._chain.plans import blank_flow, blank_state, build_state, over_arrays
from gradtx._chain.program import Program, States
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.rows import Rows
from gradtx._spec.trees import Tree, dtype_of, is_array, is_hole, unbox
from gradtx._storage.leaf import Holds, Leaf, compute
from gradtx._storage.slots import closed, put


def init(
    program: Program, params: PyTree, amend: Callable[[States], States] | None = None
) -> States:
    """The first state. `amend` may change the formats in its plan."""
    params = as_stages_need(program, params)
    tree = Tree(params)
    plan = program.plan(blank_flow(program, tree), lambda node, seen: node.stage.check_start(seen))
    plan = amend(plan) if amend else plan
    mesh = mesh_of(tree.values)

    def build(params: PyTree) -> States:
        return build_state(plan, Tree(params))

    if mesh is None or (mesh.manual_axes and not mesh.explicit_axes):
        return _committed(build_state(plan, tree), tree)
    # Outside its map, a stage that averages later still keeps one replica's copy.
    alone = program.plan(blank_flow(program, tree).replace(unreduced_axes=()))
    shardings = plan_shardings(alone, tree, mesh)
    if mesh.explicit_axes:
        return with_auto_axes(build, params, mesh, shardings)
    of_arrays, arrays = over_arrays(build, params)
    return jax.jit(of_arrays, out_shardings=shardings)(arrays)


def update(
    program: Program,
    grads: PyTree,
    state: States,
    params: PyTree,
    extra: Mapping[str, Any],
    apply: bool,
    scheduler: Any = None,
) -> tuple[PyTree, States]:
    """Returns the updates, or with `apply` the new parameters, and the new state."""
    if (state is None or is_hole(state)) and not program.remembers:
        result, _ = update(program, grads, blank_state(program), params, extra, apply, scheduler)
        return result, state
    check_call(program, grads, state, params)
    if apply and params is None:
        raise Misuse("`step` needs `params`.")
    check_keywords(program, extra)
    given = Tree(grads if params is None else params)
    params = as_stages_need(program, params)
    tree = given if params is None or params is given.source else Tree(params)

    def run_on_auto_axes(inside: tuple[Any, ...]) -> tuple[list[Any], States]:
        if scheduler:
            scheduler.enter_auto_axes(mesh.abstract_mesh, args, inside)
        return run(inside)

    def run(args: tuple[Any, ...]) -> tuple[list[Any], States]:
        grads, state, params, extra = args
        flow = enter(program, grads, state, params, scheduler)
        flow = flow.replace(extra=extra, may_apply=apply)
        flow, state = program.run(flow, dict(state))
        results = [None] * len(tree.values)
        for leaf in compute(x.applied() if apply else x.narrowed() for x in flow.leaves):
            at = leaf.members[0]
            results[at] = _new_param(leaf, flow.tree.values[at]) if apply else _update(leaf)
        return results, closed(state)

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
    if apply:
        pairs = zip(results, given.values, strict=True)
        return given.updated([x if new is None else beside(new, x) for new, x in pairs]), state
    if tree is not given:  # The updates have the dtypes that the caller's parameters have.
        pairs = zip(results, given.values, strict=True)
        results = [u.astype(dtype_of(x)) if is_array(u) else u for u, x in pairs]
    pairs = zip(results, given.values, strict=True)
    return tree.like([_no_update(x) if update is None else update for update, x in pairs]), state


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Adds updates to parameters, which keep their dtypes.

    An update may be `Rows`, or `None` for no change. Integer, boolean and key leaves never change.

    Examples:
        >>> print(gradtx.apply_updates(jnp.ones(2), jnp.array([0.5, -0.5])))
        [1.5 0.5]
    """
    tree = Tree(params)

    def add(position: int, update: Any) -> Any:
        param = tree.values[position]
        if update is None or dtype_of(param) is None:
            check_trainable(param, update, tree, position)
            return param
        return beside(add_to(on_device(param), update, position), param)

    def add_to(param: Any, update: Any, position: int) -> Any:
        dtype = dtype_of(param)
        if isinstance(update, Rows):
            return update.__radd__(param)
        if np.shape(update) not in ((), np.shape(param)):
            raise Misuse(
                f"at {tree.paths[position]!r}, the update has shape {np.shape(update)}, but the "
                f"parameter {np.shape(param)}."
            )
        common = dtype if getattr(update, "dtype", dtype) == dtype else numerics.wide(dtype)
        return numerics.cast(numerics.cast(param, common) + numerics.cast(update, common), dtype)

    with blaming("apply_updates"):
        nodes = tree.split(updates, "the updates")
        return tree.updated([add(i, unbox(node)) for i, node in enumerate(nodes)])


def _new_param(leaf: Leaf, param: jax.Array) -> Any:
    return None if leaf.holds is Holds.ABSENT else put(param, leaf.rows, leaf.array)


def _update(leaf: Leaf) -> Any:
    dtype = leaf.layout.dtype
    update = numerics.cast(leaf.array, dtype) if leaf.active else None
    if leaf.rows is None:
        return update
    if update is None:
        update = jnp.full(leaf.rows.shape + leaf.layout.shape[1:], numerics.no_change(dtype))
    return Rows(leaf.rows, update)


def _no_update(x: Any) -> Any:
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
    return jax.device_put(state, jax.tree.map(lambda x: sharding_beside(home, x), state))
