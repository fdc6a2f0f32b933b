"""Opening a state that Orbax or Flax stored in the layout of an earlier release."""

import os
from typing import Any

import numpy as np

from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint.float8 import without_slots_of_statistics
from gradtx._checkpoint.index import plain
from gradtx._checkpoint.nested_residuals import advice, with_residuals_moved_out
from gradtx._checkpoint.view import StateView, placed_like
from gradtx._checkpoint.widening import with_bytes_widened
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming, listing
from gradtx._spec.trees import Tree, is_array

Path = tuple[str, ...]

# Both libraries store a Flax box as a dict with one of these keys.
_BOX_KEYS = ("value", "raw_value")


def upgrade_state(tx: Transform, stored: PyTree, params: PyTree, like: PyTree = None) -> PyTree:
    """Today's state for `tx`, from one that Orbax or Flax stored under any release of gradtx.

    Those libraries store the layout in memory. Since 0.1.0 it has changed for:

    - `accumulate` before a stage that uses `value=`;
    - 8-bit slots of a Flax parameter with sharding annotations;
    - a global clip or a guard after a stage that hands the gradient on, such as `scale`;
    - `master_weights` inside a foreign stage, which `tx` must have in its outer chain instead;
    - Flax's float8 statistics, which no longer have slots;
    - some 8-bit slots of `adabelief`, `adadelta`, `amsgrad`, `rprop` and centered `rmsprop`.

    Arrays are matched by their paths, whatever boxes and containers hold them. Files of
    `save_state` need no upgrade.

    Args:
        tx: The optimizer that the state is from.
        stored: The state as `flax.serialization.msgpack_restore` returns it, or an Orbax
            `restore` without a target.
        params: One copy of the parameters. Only their shapes, dtypes and devices are read.
        like: A fresh state, real or abstract, whose containers and shardings the result takes. It
            is needed if the stored state has a replica axis.

    Raises:
        ValueError: An array is missing or unexpected, or has another shape or dtype.

    Examples:
        >>> import flax.serialization
        >>> tx, w = gradtx.adam(1e-3), jnp.ones(2)
        >>> data = flax.serialization.to_bytes(tx.update(w, tx.init(w))[1])
        >>> state = gradtx.upgrade_state(tx, flax.serialization.msgpack_restore(data), w)
        >>> print(gradtx.metrics(state)["step"])
        1
    """
    tx = as_transform(tx, "upgrade_state")
    if isinstance(stored, bytes | str | os.PathLike):
        raise TypeError(
            f"upgrade_state: `stored` must be a tree of arrays, not {type(stored).__name__}. Read "
            "it with `flax.serialization.msgpack_restore`, or Orbax's `restore` without a target."
        )
    with blaming("upgrade_state"):
        view = StateView.like(tx, params, like)
        target, wanted = view.tree, _arrays(view.tree)
        found = with_bytes_widened(_arrays(Tree(stored)), view.index.sites)
        found = _without_box_keys(found, wanted)
        found = without_slots_of_statistics(found, wanted)
        found = with_residuals_moved_out(
            found, wanted, lambda path: np.zeros(wanted[path].shape, wanted[path].dtype)
        )
        found = added_since_release(wanted) | with_norms_renamed(found, wanted)
        _check_fit(found, wanted)
    values = []
    for keys, model in zip(target.keys, target.values, strict=True):
        path = tuple(map(str, keys))
        values.append(placed_like(found[path], model) if path in wanted else model)
    return target.like(values)


def _arrays(tree: Tree) -> dict[Path, Any]:
    """A tree's arrays by path. The keys are strings, because that is how both libraries store."""
    pairs = zip(tree.keys, map(plain, tree.values), strict=True)
    return {tuple(map(str, keys)): x for keys, x in pairs if is_array(x)}


def _without_box_keys(stored: dict[Path, Any], wanted: dict[Path, Any]) -> dict[Path, Any]:
    # A parameter may be called "value" too, so a key is only dropped where that gives a match.
    found = {}
    for path, x in stored.items():
        short = path
        while short and short not in wanted and short[-1] in _BOX_KEYS:
            short = short[:-1]
        found[short if short in wanted and short not in found else path] = x
    return found


def added_since_release(wanted: dict[Path, Any]) -> dict[Path, Any]:
    """What 0.1.0 did not keep: a window's loss, for which NaN is unknown."""
    added = {}
    for path, x in wanted.items():
        in_accumulate = all((*path[:-1], sibling) in wanted for sibling in ("windows", "mini_step"))
        if path[-1:] == ("value",) and in_accumulate:
            added[path] = np.full(x.shape, np.nan, x.dtype)
    return added


def with_norms_renamed(found: dict[Path, Any], wanted: dict[Path, Any]) -> dict[Path, Any]:
    """Release 0.1.0 took a gradient for an update once any stage but a clip had seen it."""
    renamed = dict(found)
    for path in wanted:
        old = (*path[:-1], "update_norm")
        if path[-1:] in (("grad_norm",), ("checked_norm",)) and old in found:
            renamed[path] = renamed.pop(old)
    return renamed


def _check_fit(found: dict[Path, Any], wanted: dict[Path, Any]) -> None:
    problems = []
    if missing := ["/".join(path) for path in wanted if path not in found]:
        problems.append(f"missing: {listing(missing)}")
    if unexpected := ["/".join(path) for path in found if path not in wanted]:
        problems.append(f"unexpected: {listing(unexpected)}")
    problems += advice(path for path in found if path not in wanted)
    different = [p for p in wanted if p in found and _type(found[p]) != _type(wanted[p])]
    for path in different[:8]:
        name = "/".join(path)
        problems.append(f"{name!r} should be {_type(wanted[path])}, but is {_type(found[path])}")
    if problems:
        raise Misuse(
            "the stored state does not fit this optimizer and these parameters.\n  "
            + "\n  ".join(problems)
            + "\nPass the optimizer that it was saved from, and `like=` if it has a replica axis."
        )


def _type(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}"
