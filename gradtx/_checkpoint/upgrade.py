"""Opening a state that Orbax or Flax stored in the layout of an earlier release."""

import os
from typing import Any

import numpy as np

from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint import old_layouts
from gradtx._checkpoint.entries import plain
from gradtx._checkpoint.old_layouts import Path
from gradtx._checkpoint.old_stacks import without_stacked_statistics
from gradtx._checkpoint.placing import placed_like
from gradtx._checkpoint.table import StateTable, as_users_see_it
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming, quoted
from gradtx._spec.trees import Tree, is_array


def upgrade_state(tx: Transform, stored: PyTree, params: PyTree, like: PyTree = None) -> PyTree:
    """Today's state for `tx`, from one that Orbax or Flax stored under any release of gradtx.

    Those libraries store the layout in memory. Since 0.1.0 it has changed for:

    - `accumulate` with `data_parallel`, or before a stage that may read `value=`;
    - `master_weights(24)`;
    - 8-bit slots of a Flax parameter with sharding annotations;
    - a global clip or a guard after a stage that hands the gradient on, such as `scale`;
    - `master_weights` inside a foreign stage, which `tx` must have in its outer chain instead;
    - Flax's float8 statistics, which no longer have slots;
    - some 8-bit slots of `adabelief`, `adadelta`, `amsgrad`, `rprop` and centered `rmsprop`.

    Arrays are matched by their paths, whatever boxes and containers hold them. For an edited
    chain, pass the result to `migrate_state`. Files of `save_state` need no upgrade.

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
        table = StateTable(as_users_see_it(tx), params, like)
        target = Tree(table.shown(list(table.models.values())))
        wanted = _arrays(target)
        found = old_layouts.with_bytes_widened(_arrays(Tree(stored)), table.entries())
        found = without_stacked_statistics(found, table)
        found = old_layouts.with_todays_slots(
            old_layouts.without_box_keys(found, wanted),
            wanted,
            lambda path: np.zeros(wanted[path].shape, wanted[path].dtype),
        )
        today = old_layouts.with_todays_scalars(found, wanted)
        for path in today.keys() - found.keys():
            today[path] = np.full(wanted[path].shape, today[path], wanted[path].dtype)
        _check_fit(today, wanted)

    values = []
    for keys, model in zip(target.keys, target.values, strict=True):
        path = tuple(map(str, keys))
        values.append(placed_like(today[path], model) if path in wanted else model)
    return target.like(values)


def _arrays(tree: Tree) -> dict[Path, Any]:
    """A tree's arrays by path. The keys are strings, because that is how both libraries store."""
    pairs = zip(tree.keys, map(plain, tree.values), strict=True)
    return {tuple(map(str, keys)): x for keys, x in pairs if is_array(x)}


def _check_fit(found: dict[Path, Any], wanted: dict[Path, Any]) -> None:
    problems = []
    if missing := ["/".join(path) for path in wanted if path not in found]:
        problems.append(f"missing: {quoted(missing)}")
    if unexpected := ["/".join(path) for path in found if path not in wanted]:
        problems.append(f"unexpected: {quoted(unexpected)}")
    problems += old_layouts.advice(path for path in found if path not in wanted)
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
