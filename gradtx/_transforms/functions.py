"""Plain functions on trees: as stages, and for keeping a slow copy of the weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx._chain.foreign import Foreign
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import Count, Function, Number, PyTree, check_argument
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.numerics import cast, mix, wide
from gradtx._spec.plain import Scalar
from gradtx._spec.trees import Tree, dtype_of, is_narrow, unbox
from gradtx._spec.values import Value, constructor
from gradtx._storage.param_rounding import add_stochastically


class Stateless(Foreign):
    stateless = True
    output_units = ""


class _Update(Value):
    """An `update` that compares and pickles as the function in it does."""

    f: Callable[..., Any]
    by_leaf: bool

    def __call__(self, updates: PyTree, state: None, params: PyTree) -> tuple[PyTree, None]:
        if not self.by_leaf:
            return self.f(updates, params), None
        if params is None:
            return jax.tree.map(lambda g: self.f(g, None), updates), None
        return jax.tree.map(self.f, updates, params), None


def _no_state(params: PyTree) -> None:
    return None


@constructor
def stateless(f: Function) -> Transform:
    """The stage that returns `f(updates, params)`. Without parameters, `params` is `None`.

    Examples:
        >>> tx, g = gradtx.stateless(lambda updates, params: -updates), jnp.ones(2)
        >>> print(tx.update(g, tx.init(g))[0])
        [-1. -1.]
    """
    return Stateless(_no_state, _Update(f, by_leaf=False))


@constructor
def stateless_with_tree_map(f: Function) -> Transform:
    """The stage that returns `f(update, param)` for each leaf."""
    return Stateless(_no_state, _Update(f, by_leaf=True))


def incremental_update(new_tensors: PyTree, old_tensors: PyTree, step_size: Scalar) -> PyTree:
    """`step_size * new + (1 - step_size) * old` for each leaf, as for a target network.

    It is computed in float32 or wider, and has the dtypes of `old_tensors`, to which it is rounded
    stochastically. Integer, boolean and key leaves are taken from `new_tensors`.

    Examples:
        >>> print(gradtx.incremental_update(jnp.array(4.0), jnp.array(0.0), 0.25))
        1.0
    """
    step_size = Number(schedulable=False).check(step_size, "incremental_update: `step_size`")
    tree = Tree(old_tensors)

    def blend(path: str, new: Any, old: Any) -> Any:
        if dtype_of(old) is None or new is None:
            return new
        if np.shape(new) != np.shape(old):
            raise Misuse(f"at {path!r}, the shapes {np.shape(new)} and {np.shape(old)} differ.")
        return blended(new, old, step_size)

    with blaming("incremental_update"):
        news = map(unbox, tree.split(new_tensors, "`new_tensors`"))
        return tree.like(list(map(blend, tree.paths, news, tree.values)))


def blended(new: Any, old: Any, step_size: Scalar) -> jax.Array:
    dtype = wide(dtype_of(old))
    exact = cast(mix(cast(new, dtype), cast(old, dtype), step_size), dtype)
    if not is_narrow(old):
        return exact
    # A whole step must arrive exactly, however far below `old` it ends.
    moved = add_stochastically(old, exact - cast(old, dtype))
    return jnp.where(step_size == 1, exact.astype(old.dtype), moved)


def periodic_update(
    new_tensors: PyTree, old_tensors: PyTree, steps: jax.typing.ArrayLike, update_period: Any
) -> PyTree:
    """`new_tensors` if `steps` is a multiple of `update_period`, and otherwise `old_tensors`.

    Examples:
        >>> print([gradtx.periodic_update(1, 0, step, 3).item() for step in range(4)])
        [1, 0, 0, 1]
    """
    period = check_argument(Count, update_period, "periodic_update: `update_period`")
    return optax.periodic_update(new_tensors, old_tensors, steps, period)
