"""Differentiating through table lookups without forming a table-sized gradient.

`jax.grad` can only return something shaped like its input. So the loss is traced, each lookup in a
chosen table gets a zero added to its result, and the gradient is taken with respect to the zeros.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from gradtx._autodiff.trained import trained_leaves
from gradtx._spec import compat, jaxprs, numerics
from gradtx._spec.arguments import Flag, PyTree, check_argument
from gradtx._spec.axes import vary, varying_axes
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.rows import Rows
from gradtx._spec.selectors import Mask, evaluate
from gradtx._spec.trees import Tree

# The primitives after which a table is still the same table.
_KEEPS_ROWS = {"copy", "sharding_constraint", "reshard", compat.MARK_VARYING}


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["array"],
    meta_fields=["position", "path", "casts"],
)
@dataclasses.dataclass(frozen=True)
class _Table:
    """Marks a table while the loss is evaluated."""

    array: jax.Array
    position: int
    path: str
    casts: tuple[Any, ...] = ()
    """The dtypes it has been converted to, in order. Only looked-up rows really are."""

    def converted(self, rows: jax.Array) -> jax.Array:
        """Rows of `array`, perhaps widened, as the loss would have seen them."""
        for dtype in self.casts or (self.array.dtype,):
            rows = rows.astype(dtype)
        return rows


Probe = Callable[[_Table, jax.Array], jax.Array]
"""Is shown a table and the rows of one lookup, in float32 or wider, and returns the rows to use."""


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
    arrays = trained_leaves(tree)
    chosen = evaluate(tables, tree)
    dense = {i: x for i, x in arrays.items() if not chosen[i]}

    def on_arrays(arrays: dict[int, Any]) -> Any:
        return fun(tree.like([arrays.get(i, x) for i, x in enumerate(tree.values)]))

    traced, shapes = jax.make_jaxpr(on_arrays, return_shape=True)(arrays)

    def evaluate_with(dense: dict[int, Any], probe: Probe) -> tuple[Any, list[jax.Array]]:
        inputs = [
            dense[i] if i in dense else _Table(x, i, tree.paths[i]) for i, x in arrays.items()
        ]
        outputs, found = _evaluate(traced, inputs, probe)
        return jax.tree.unflatten(jax.tree.structure(shapes), map(_untagged, outputs)), found

    lookups = []

    def record(table: _Table, rows: jax.Array) -> jax.Array:
        lookups.append((table.position, rows.shape, rows.dtype, varying_axes(rows)))
        return rows

    def perturbed(dense: dict[int, Any], zeros: list[jax.Array]) -> Any:
        unused = iter(zeros)
        output, found = evaluate_with(dense, lambda table, rows: rows + next(unused))
        return output[0] if has_aux else output, (output, found)

    jax.make_jaxpr(lambda dense: evaluate_with(dense, record))(dense)
    zeros = [
        vary(jnp.full(shape, numerics.no_change(dtype)), tuple(axes))
        for _, shape, dtype, axes in lookups
    ]
    (grads, values), (output, found) = jax.grad(perturbed, (0, 1), has_aux=True)(dense, zeros)
    for i in arrays.keys() - dense.keys():
        own = [n for n, lookup in enumerate(lookups) if lookup[0] == i]
        grads[i] = _joined([Rows(found[n], values[n]) for n in own], arrays[i])
    return output, tree.like([grads.get(i) for i in range(len(tree.values))])


def _joined(parts: list[Rows], table: jax.Array) -> Rows:
    dtype = numerics.wide(table.dtype)
    nothing = Rows(jnp.zeros(0, jnp.int32), jnp.zeros((0, *table.shape[1:]), dtype))
    indices, values = zip(*(rows.flat(table.shape) for rows in parts or [nothing]), strict=True)
    return Rows(jnp.concatenate(indices), jnp.concatenate(values, dtype=dtype))


def _evaluate(body: Any, inputs: list[Any], probe: Probe) -> tuple[list[Any], list[jax.Array]]:
    """The outputs of a jaxpr, and the indices of each lookup in it, in order."""
    found: list[jax.Array] = []

    def handle(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        if not any(isinstance(x, _Table) for x in args):
            return jaxprs.bind(eqn, args)
        if jaxprs.is_call(eqn):
            run = functools.partial(_evaluate, probe=probe)
            outputs, indices = jaxprs.enter_call(eqn, args, run)
        else:
            outputs, indices = _on_table(eqn, args, probe)
        found.extend(indices)
        return outputs

    return jaxprs.evaluate(body, inputs, handle), found


def _on_table(eqn: JaxprEqn, args: list[Any], probe: Probe) -> tuple[list[Any], list[jax.Array]]:
    """The outputs of an equation that reads a table, and its indices if it is a lookup."""
    name, table = eqn.primitive.name, next(x for x in args if isinstance(x, _Table))
    if name == "stop_gradient":
        return [_untagged(table)], []
    if name == "convert_element_type" and jnp.issubdtype(eqn.params["new_dtype"], jnp.inexact):
        return [dataclasses.replace(table, casts=(*table.casts, eqn.params["new_dtype"]))], []
    if name in _KEEPS_ROWS:
        return [dataclasses.replace(table, array=jaxprs.bind(eqn, [table.array])[0])], []
    shape = table.array.shape
    indices = _looked_up(eqn, shape, args[1:]) if args[0] is table else None
    if indices is None:
        raise Misuse(
            f"the table {table.path!r} goes into `{name}`, which is not a lookup of whole rows, so "
            "its gradient is not row-sparse. Leave it out of `tables`, or look the rows up first."
        )
    rows = jaxprs.bind(eqn, [table.array, *args[1:]])[0]
    rows = table.converted(probe(table, rows.astype(numerics.wide(rows.dtype))))
    if table.casts and eqn.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
        # The fill value is not part of the table, so the conversions must not round it.
        missing = (indices == shape[0]).reshape(indices.shape + (1,) * (len(shape) - 1))
        rows = jnp.where(missing, jnp.asarray(eqn.params["fill_value"], rows.dtype), rows)
    return [rows], [indices]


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
        start = jnp.clip(_widened(args[0]), 0, shape[0] - result[0]).astype(jnp.int32)
        return start + jnp.arange(result[0], dtype=jnp.int32)
    if name != "gather":
        return None
    numbers = params["dimension_numbers"]
    offsets = numbers.offset_dims[len(numbers.offset_dims) - len(shape) + 1 :]
    if (
        tuple(params["slice_sizes"]) != (1, *shape[1:])
        or numbers.start_index_map[:1] != (0,)
        or numbers.operand_batching_dims
        or offsets != tuple(range(leading, len(result)))
    ):
        return None
    indices = _widened(args[0])[..., 0].reshape(result[:leading])
    if params["mode"] == lax.GatherScatterMode.CLIP:
        return jnp.clip(indices, 0, shape[0] - 1)
    return jnp.where((indices < 0) | (indices >= shape[0]), shape[0], indices.astype(jnp.int32))


def _widened(indices: Any) -> jax.Array:
    """The indices in a dtype that can also hold the table's height."""
    indices = jnp.asarray(indices)
    return indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices


def _untagged(x: object) -> Any:
    return x.converted(x.array) if isinstance(x, _Table) else x
