"""Differentiating through table lookups without forming a table-sized gradient.

`jax.grad` can only return something shaped like its input. So the loss is traced, each lookup in a
chosen table gets a zero added to its result, and the gradient is taken with respect to the zeros.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._core import numerics
from gradtx._core.arguments import Flag, PyTree, check_argument
from gradtx._core.errors import Misuse, blaming
from gradtx._core.layout import vary, varying_axes
from gradtx._core.rows import Rows
from gradtx._core.selectors import Mask, evaluate
from gradtx._core.trees import Tree, dtype_of

# Primitives that only call a body, and those after which a table is still the same table.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"}
_KEEPS_ROWS = {"copy", "sharding_constraint", "reshard", "pvary"}


class _Table(NamedTuple):
    """Marks a table while the loss is evaluated."""

    path: str
    array: jax.Array
    cast: Any = None
    """The dtype it has been converted to. Only the rows that are looked up really are."""


Probe = Callable[[_Table, jax.Array, jax.Array], jax.Array]
"""Is shown a table, the indices of a lookup and its result, and returns the result to use."""


def value_and_row_grad(
    fun: Callable[..., Any], tables: Any, has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, but the gradients of the chosen tables are `Rows`.

    `fun(params, ...)` may look a table up any number of times along its first axis: with
    `table[ids]`, `table[:n]`, `jnp.take` or Flax's `Embed`. Any other use of it, a product with
    the whole table or a lookup inside a `scan`, is an error that names it.

    Args:
        tables: A selector or a mask of the leaves that get `Rows`.

    Examples:
        >>> def loss(params, ids):
        ...     return jnp.sum(params["table"][ids] * params["w"])
        >>> params = {"table": jnp.ones((1000, 2)), "w": jnp.array([1.0, 2.0])}
        >>> grad = gradtx.value_and_row_grad(loss, gradtx.select("table"))
        >>> value, grads = grad(params, jnp.array([7, 3]))
        >>> print(value, grads["table"].indices, grads["table"].values.tolist(), grads["w"])
        6.0 [7 3] [[1.0, 2.0], [1.0, 2.0]] [2. 2.]
    """
    tables = check_argument(Mask, tables, "value_and_row_grad: `tables`")
    has_aux = check_argument(Flag, has_aux, "value_and_row_grad: `has_aux`")

    @functools.wraps(fun)
    def value_and_grad(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        with blaming("value_and_row_grad"):
            return _value_and_grad(lambda p: fun(p, *args, **kwargs), Tree(params), tables, has_aux)

    return value_and_grad


def _value_and_grad(fun: Callable[[PyTree], Any], tree: Tree, tables: Any, has_aux: bool) -> Any:
    arrays = {i: x for i, x in enumerate(tree.values) if dtype_of(x) is not None}
    chosen = evaluate(tables, tree)
    dense = {i: x for i, x in arrays.items() if not chosen[i]}

    def on_arrays(arrays: dict[int, Any]) -> Any:
        return fun(tree.like([arrays.get(i, x) for i, x in enumerate(tree.values)]))

    traced, shapes = jax.make_jaxpr(on_arrays, return_shape=True)(arrays)

    def evaluate_with(dense: dict[int, Any], probe: Probe) -> Any:
        inputs = [dense[i] if i in dense else _Table(tree.paths[i], x) for i, x in arrays.items()]
        outputs = _evaluate(traced, inputs, probe)
        return jax.tree.unflatten(jax.tree.structure(shapes), map(_untagged, outputs))

    lookups = []

    def record(table: _Table, indices: jax.Array, rows: jax.Array) -> jax.Array:
        lookups.append((table.path, rows.shape, numerics.wide(rows.dtype), varying_axes(rows)))
        return rows

    def perturbed(dense: dict[int, Any], zeros: list[jax.Array]) -> Any:
        found: list[jax.Array] = []

        def add_zero(table: _Table, indices: jax.Array, rows: jax.Array) -> jax.Array:
            found.append(indices)
            return rows + zeros[len(found) - 1].astype(rows.dtype)

        output = evaluate_with(dense, add_zero)
        return output[0] if has_aux else output, (output, found)

    jax.make_jaxpr(lambda dense: evaluate_with(dense, record))(dense)
    zeros = [vary(jnp.zeros(shape, dtype), tuple(axes)) for _, shape, dtype, axes in lookups]
    (grads, values), (output, found) = jax.grad(perturbed, (0, 1), has_aux=True)(dense, zeros)
    for i in arrays.keys() - dense.keys():
        own = [n for n, lookup in enumerate(lookups) if lookup[0] == tree.paths[i]]
        grads[i] = _joined([Rows(found[n], values[n]) for n in own], arrays[i])
    return output, tree.like([grads.get(i) for i in range(len(tree.values))])


def _joined(parts: list[Rows], table: jax.Array) -> Rows:
    dtype = numerics.wide(table.dtype)
    nothing = Rows(jnp.zeros(0, jnp.int32), jnp.zeros((0, *table.shape[1:]), dtype))
    indices, values = zip(*(rows.flat(table.shape) for rows in parts or [nothing]), strict=True)
    return Rows(jnp.concatenate(indices), jnp.concatenate(values, dtype=dtype))


def _evaluate(body: Any, inputs: Sequence[Any], probe: Probe) -> list[Any]:
    jaxpr = getattr(body, "jaxpr", body)
    env = dict(zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True))
    env |= zip(jaxpr.invars, inputs, strict=True)

    def read(atom: Any) -> Any:
        return atom.val if hasattr(atom, "val") else env[atom]  # A literal, or a variable.

    for eqn in jaxpr.eqns:
        args = list(map(read, eqn.invars))
        tagged = any(isinstance(x, _Table) for x in args)
        outputs = _on_table(eqn, args, probe) if tagged else _bind(eqn, args)
        env |= zip(eqn.outvars, outputs, strict=True)
    return list(map(read, jaxpr.outvars))


def _bind(eqn: Any, args: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        outputs = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def _on_table(eqn: Any, args: list[Any], probe: Probe) -> list[Any]:
    name, table = eqn.primitive.name, next(x for x in args if isinstance(x, _Table))
    if name in _CALLS:
        return _evaluate(eqn.params[_CALLS[name]], args, probe)
    if name == "stop_gradient":
        return [_untagged(table)]
    if name == "convert_element_type" and jnp.issubdtype(eqn.params["new_dtype"], jnp.inexact):
        return [table._replace(cast=eqn.params["new_dtype"])]
    if name in _KEEPS_ROWS:
        return [table._replace(array=_bind(eqn, [table.array])[0])]
    indices = _looked_up(eqn, table.array.shape, args[1:]) if args[0] is table else None
    if indices is None:
        raise Misuse(
            f"the table {table.path!r} goes into `{name}`, which is not a lookup of whole rows, so "
            "its gradient is not row-sparse. Leave it out of `tables`, or look the rows up first."
        )
    rows = _bind(eqn, [table.array, *args[1:]])[0]
    return [probe(table, indices, rows.astype(table.cast or rows.dtype))]


def _looked_up(eqn: Any, shape: tuple[int, ...], args: list[Any]) -> jax.Array | None:
    """The indices of the rows that an equation reads, if it reads whole rows and nothing else."""
    name, params, result = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
    leading = len(result) - len(shape) + 1
    if not shape or leading < 0 or result[leading:] != shape[1:]:
        return None
    if name == "slice":
        step = (params["strides"] or [1])[0]
        return jnp.arange(params["start_indices"][0], params["limit_indices"][0], step)
    if name == "dynamic_slice":
        return jnp.clip(args[0], 0, shape[0] - result[0]) + jnp.arange(
            result[0], dtype=args[0].dtype
        )
    if name != "gather":
        return None
    numbers = params["dimension_numbers"]
    offsets = numbers.offset_dims[len(numbers.offset_dims) - len(shape) + 1 :]
    whole_rows = tuple(params["slice_sizes"]) == (1, *shape[1:]) and numbers.start_index_map[
        :1
    ] == (0,)
    if (
        not whole_rows
        or numbers.operand_batching_dims
        or offsets != tuple(range(leading, len(result)))
    ):
        return None
    indices = jnp.asarray(args[0])[..., 0].reshape(result[:leading])
    if params["mode"] == lax.GatherScatterMode.CLIP:
        return jnp.clip(indices, 0, shape[0] - 1)
    return jnp.where((indices < 0) | (indices >= shape[0]), shape[0], indices.astype(jnp.int32))


def _untagged(x: Any) -> Any:
    return x.array.astype(x.cast or x.array.dtype) if isinstance(x, _Table) else x
