"""A state as a flat map from names to arrays, in a form that no layout in memory changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint import roles
from gradtx._checkpoint.float8 import tree_of_state, tree_to_load
from gradtx._checkpoint.names import STAGES, of_replica
from gradtx._checkpoint.shown import as_shown, view_like, view_of
from gradtx._checkpoint.sources import MOST, Source
from gradtx._checkpoint.view import StateView
from gradtx._spec.arguments import Flag, PyTree, check_argument, wrong_type
from gradtx._spec.errors import Misuse, blaming, listing, warn


def export_state(tx: Transform, state: PyTree, params: PyTree) -> dict[str, np.ndarray]:
    """The state as NumPy arrays by name: `stage/scalar` and `stage/slot/path`.

    Each slot has its parameter's own shape, whether the state is sharded, packed or compressed.
    What differs between replicas has one entry for each, with `@0`, `@1` and so on appended.
    Where the names alone could mislead a later load, the entry `#stages` describes the chain.

    Args:
        state: It may have a leading replica axis, or come from `shard_map`.
        params: One copy of the parameters. Only their shapes and dtypes are read.

    Examples:
        >>> tx, params = gradtx.sgd(0.1, momentum=0.9), {"w": jnp.ones(2)}
        >>> list(gradtx.export_state(tx, tx.init(params), params))
        ['trace/count', 'trace/trace/w', 'learning_rate/count', 'learning_rate/learning_rate']
    """
    with blaming("export_state"):
        tx = as_transform(tx, "export_state")
        view = view_of(tx, state, tree_of_state(tx, params, state))
        arrays, stages = exported(view), roles.describe(view.index, view.replicas)
    if not roles.is_plain(stages, view.index):
        text = roles.encode(stages, view.index.trained)
        arrays[STAGES] = np.frombuffer(text.encode(), np.uint8).copy()
    return arrays


def import_state(
    tx: Transform,
    arrays: Mapping[str, Any],
    params: PyTree,
    like: PyTree = None,
    partial: bool = False,
) -> PyTree:
    """The state of `tx` that has the values from `export_state`.

    Stages without slots, such as clips, guards, rates and decay, may have come or gone. So may
    `compress_state` and `count_per_leaf`. Any other difference is an error that lists them all, and
    so is an edit that changes what a slot means.

    Args:
        params: One copy of the parameters, real or abstract. The state lands on their devices.
        like: A state, real or abstract, whose containers, replica axis and shardings the result
            takes instead.
        partial: Start new stages and parameters afresh and drop those that are gone, with a
            warning. A changed shape is still an error, which `migrate_state` may solve. So is a
            new parameter under an old step count, which `count_per_leaf` solves.

    Examples:
        >>> old, w = gradtx.adam(0.1), jnp.ones(2)
        >>> w, state = old.step(w, old.init(w), w)
        >>> new = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.01))
        >>> state = gradtx.import_state(new, gradtx.export_state(old, state, w), w)
        >>> print(gradtx.metrics(state)["step"])
        1
    """
    if not (isinstance(arrays, Mapping) and all(isinstance(name, str) for name in arrays)):
        raise TypeError("import_state: `arrays` must map names to arrays, as `export_state`'s do.")
    copies = {name: np.array(x) for name, x in arrays.items()}
    for name in (name for name, x in copies.items() if x.dtype.kind in "OSU"):
        raise wrong_type(f"import_state: the entry {name!r}", "an array", arrays[name])
    partial = check_argument(Flag, partial, "import_state: `partial`")
    with blaming("import_state"):
        tx = as_transform(tx, "import_state")
        view, stages = view_like(tx, tree_to_load(tx, params, like, copies), like), None
        if STAGES in copies:
            text = copies.pop(STAGES).astype(np.uint8).tobytes()
            stages = roles.decode(text, view.index.trained)
        return as_shown(view, imported(view, copies, stages, partial), like)


def exported(view: StateView) -> dict[str, np.ndarray]:
    arrays = {}
    for site in view.index.sites:
        values = view.read(site)
        for replica, i in np.ndindex(values.shape[:2]):
            name = site.names[i] if len(values) == 1 else of_replica(site.names[i], replica)
            arrays[name] = np.asarray(values[replica, i, ...], order="C")
    return arrays


def imported(
    view: StateView,
    arrays: dict[str, np.ndarray],
    stages: list[roles.Role] | None,
    partial: bool,
    origin: str = "",
) -> PyTree:
    """A state like `view`'s, which may keep the memory of `arrays`. `stages` saved them."""
    source = Source(view, arrays, stages)
    gaps = [] if partial else source.gaps()
    if problems := gaps + source.misfits():
        lines = "".join(f"\n  {line}" for line in problems) + origin
        if gaps:
            lines += "\n`partial=True` starts what is missing afresh, and drops what is unexpected."
        if gaps and source.misread:
            lines += " It also starts afresh what is in other units. To keep that, undo the edit."
        raise Misuse(f"the checkpoint does not fit this optimizer and these parameters.{lines}")
    source.restart()
    source.check_counts()
    notes = {"Started afresh": source.missing, "Dropped": source.unexpected}
    if any(notes.values()):
        warn(" ".join(f"{key}: {listing(x, MOST)}." for key, x in notes.items() if x))
    for doubt in source.doubts:
        warn(doubt)
    return view.build(source.values)
