"""Turns the caller's trees into a flow, and checks them on the way in."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.jobs import Backend
from gradtx._chain.flow import Flow
from gradtx._chain.plans import layout_of
from gradtx._chain.program import Program, States
from gradtx._chain.replicas import check_own_parameters, copied_over
from gradtx._chain.statistics import statistics_in
from gradtx._chain.traits import ANY_KEYWORD, READERS, Trait
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import Axes, gather, is_bound, vary
from gradtx._spec.errors import OVERWRITTEN, Misuse, quoted
from gradtx._spec.rows import NO_HEIGHT, UNKNOWN_HEIGHT, Rows
from gradtx._spec.trees import Tree, dtype_of, is_array, unbox
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import take


def check_call(program: Program, grads: PyTree, state: Any, params: PyTree) -> None:
    names = set(program.state_names)

    def is_state(x: object) -> bool:
        return isinstance(x, Mapping) and set(x) == names

    if not is_state(state):
        if names and (is_state(grads) or is_state(params)):
            raise Misuse("the arguments are swapped. Their order is (grads, state, params).")
        found = quoted(state) if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise Misuse(
            f"the state should be the dict from this optimizer's `init`, with the stages "
            f"{quoted(program.state_names) or 'none'}, but found {found or 'an empty one'}. "
            "`import_state` and `from_optax` convert other states."
        )
    check_stage_states(program, state)
    for node in program.walk():
        for axis in node.averages_over:
            if not is_bound(axis):
                raise Misuse(
                    f"{node.title} must run inside a `pmap` or `shard_map` over the axis {axis!r}. "
                    "Under plain `jit` on a mesh, leave it out: the gradient is already global."
                )


def check_stage_states(program: Program, state: Mapping[str, object]) -> None:
    """Refuses a state in which something else has taken the place of a stage's dict."""
    for node in program.walk():
        own = state.get(node.name)
        if node.stage.counted and not (isinstance(own, Mapping) and "count" in own):
            raise Misuse(
                f"the state of {node.title} should be a dict with its `count`, but is a "
                f"{type(own).__name__}. {OVERWRITTEN.format(node.name)}"
            )
        for label, group in node.groups.items():
            if isinstance(own, Mapping) and isinstance(own.get(label), Mapping):
                check_stage_states(group, own[label])


def check_keywords(
    program: Program, extra: Mapping[str, Any], tree: Tree, is_whole: Callable[[], bool]
) -> None:
    """Refuses those keywords, with a meaning of gradtx's own, that could be lost or used twice.

    Optax's wrappers hand every keyword to each of their parts. So unless the program is a whole
    optimizer, a keyword that it does not read may be another part's, which may also read it again.
    """
    for name, readers in READERS.items():
        if name not in extra and name in program.keywords and ANY_KEYWORD not in program.keywords:
            unread = extra.keys() - program.keywords
            if typos := difflib.get_close_matches(name, unread, cutoff=0.8):
                raise Misuse(f"no stage reads `{typos[0]}=`. Did you mean `{name}=`?")
        if extra.get(name) is None or program.as_optax:
            continue
        if not {name, ANY_KEYWORD} & program.keywords and not tree.has_holes and is_whole():
            raise Misuse(
                f"`{name}=` would have no effect, because the chain has no {readers}. Add the "
                "stage to the same `gradtx.chain`, or leave the keyword out."
            )
        for last in list(program.walk())[-1:]:
            if last.stage.governs and name in last.stage._keywords and not is_whole():
                raise Misuse(
                    f"{last.title} reads `{name}=`, but has no stage after it, so whatever follows "
                    "could apply it again. Put the optimizer after it, in one `gradtx.chain`."
                )


def check_trainable(param: object, change: object, tree: Tree, position: int) -> None:
    """Refuses a gradient or an update for a leaf that cannot take it."""
    if is_array(param) or not (isinstance(change, Rows) or dtype_of(change) is not None):
        return
    if param is None or isinstance(param, int | str) or callable(param):
        found, fix = repr(param), "Make it one"
    else:
        found, fix = f"a {type(param).__name__}", "Register that as a pytree"
    raise Misuse(
        f"the parameter {tree.paths[position]!r} should be an array, but is {found}. {fix}, or "
        "pass `None` as its gradient."
    )


def enter(program: Program, grads: PyTree, state: States, params: PyTree, backend: Backend) -> Flow:
    has_params, axes = params is not None, program.replica_axes
    tree = Tree(params if has_params else grads)
    gradients = map(unbox, tree.split(grads, "the gradients")) if has_params else tree.values
    leaves = []
    copies = copied_over(axes, tree, state, has_params)
    statistics = statistics_in(tree)
    for i, (param, grad) in enumerate(zip(tree.values, gradients, strict=True)):
        if i in statistics:
            continue
        if isinstance(param, Rows):
            shape = (_height(state, tree, i), *param.row_shape)
            if shape[0] == UNKNOWN_HEIGHT and program.has(Trait.READS_NORM):
                raise Misuse(f"at {tree.paths[i]!r}, {NO_HEIGHT}")
            param = jax.ShapeDtypeStruct(shape, param.values.dtype)
        layout = layout_of(param, copies[i])
        if layout is None:
            check_trainable(param, grad, tree, i)
            continue
        param = _as_array(param) if has_params else None
        leaf = Leaf((i,), layout, param=param, backend=backend)
        try:
            leaves.append(_with_gradient(leaf, grad, copies[i]))
        except Misuse as error:
            raise Misuse(f"at {tree.paths[i]!r}, {error}") from None
    flow = Flow(tree, tuple(leaves), has_params=has_params)
    check_own_parameters(program, flow)
    return flow


def _as_array(x: object) -> jax.Array:
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def _with_gradient(leaf: Leaf, grad: Any, replica_axes: Axes) -> Leaf:
    if grad is None or getattr(grad, "dtype", None) == jax.dtypes.float0:
        return leaf
    if isinstance(grad, Rows):
        leaf = _with_rows(leaf, grad, replica_axes)
    elif not (is_array(grad) or isinstance(grad, int | float | complex)):
        raise Misuse(f"the gradient should be an array, but is a {type(grad).__name__}.")
    elif np.shape(grad) != leaf.layout.shape:
        raise Misuse(
            f"the gradient has shape {np.shape(grad)}, but the parameter {leaf.layout.shape}."
        )
    else:
        leaf = leaf.with_value(_as_array(grad))
    dtype = dtype_of(leaf.array)
    if dtype is not None and dtype.kind == "c" and leaf.layout.dtype.kind != "c":
        raise Misuse(f"the gradient is {dtype}, but the parameter is {leaf.layout.dtype}.")
    return leaf


def _with_rows(leaf: Leaf, grad: Rows, replica_axes: Axes) -> Leaf:
    """Sums repeats into their first row, and pads the others. All replicas get one list of rows."""
    indices, values = grad.flat(leaf.layout.shape)
    height, wanted = leaf.layout.shape[0], indices
    for axis in replica_axes:
        wanted = gather(wanted, axis).ravel()
    ordered = jnp.sort(wanted if wanted.size else jnp.append(wanted, height))
    rows = jnp.where(jnp.append(False, ordered[1:] == ordered[:-1]), height, ordered)
    if rows.size > height:
        ordered = rows = jnp.sort(rows)[:height]
    ordered = vary(ordered, replica_axes)  # JAX 0.7 searches only what varies like the indices.
    places = jnp.where(indices < height, jnp.searchsorted(ordered, indices), rows.size)
    summed = jax.ops.segment_sum(numerics.cast(values, leaf.layout.wide), places, rows.size)
    param = None if leaf.param is None else take(leaf.param, rows)
    return leaf.with_value(summed)._replace(rows=rows, param=param)


def _height(state: States, tree: Tree, position: int) -> int:
    """The height of a table that was not passed, read off any slot that mirrors it."""
    keys, row_shape = tree.keys[position], tree.values[position].row_shape
    slots = Tree(state)
    # Shortest first: a longer path that ends alike is another parameter's.
    for found, x in sorted(zip(slots.keys, slots.values, strict=True), key=lambda x: len(x[0])):
        # A slot is one array, or a tuple of arrays that all have the table's height.
        paths = [found, found[:-1]] if found[-1] == 0 else [found]
        is_slot = any(path[len(path) - len(keys) :] == keys for path in paths)
        if is_slot and is_array(x) and x.ndim and x.shape[1:] == row_shape:
            return x.shape[0]
    return UNKNOWN_HEIGHT
