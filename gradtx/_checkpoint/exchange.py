"""A state as a flat map from names to arrays, in a form that no layout in memory changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint import records
from gradtx._checkpoint.checkpoint import read_arrays
from gradtx._checkpoint.float8 import tree_of_state, tree_to_load
from gradtx._checkpoint.forms import Saved
from gradtx._checkpoint.names import STAGES, of_replica
from gradtx._checkpoint.restore import Options, restore
from gradtx._checkpoint.table import StateTable
from gradtx._inspect.containers import state_in
from gradtx._spec.arguments import Flag, PyTree, check_argument, wrong_type
from gradtx._spec.errors import Misuse, blaming


def export_state(tx: Transform, state: PyTree, params: PyTree) -> dict[str, np.ndarray]:
    """The state as NumPy arrays by name: `stage/scalar` and `stage/slot/path`.

    Each slot has its parameter's own shape, whether the state is sharded, packed or compressed.
    What differs between replicas has one entry for each, with `@0`, `@1` and so on appended.
    The entry `#stages` describes the chain, so that a load can tell how it has been edited.

    Args:
        state: It may have a leading replica axis, or come from `shard_map`.
        params: One copy of the parameters. Only their shapes and dtypes are read.

    Examples:
        >>> tx, params = gradtx.sgd(0.1, momentum=0.9), {"w": jnp.ones(2)}
        >>> list(gradtx.export_state(tx, tx.init(params), params))[:3]
        ['trace/count', 'trace/trace/w', 'learning_rate/count']
    """
    with blaming("export_state"):
        arrays, description = exported(as_transform(tx, "export_state"), state, params)
    return arrays | {STAGES: np.frombuffer(description.encode(), np.uint8).copy()}


def import_state(
    tx: Transform,
    arrays: Mapping[str, Any],
    params: PyTree,
    like: PyTree = None,
    partial: bool = False,
    *,
    saved_from: Transform | None = None,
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
        saved_from: The optimizer that stored the arrays, in place of what they say of it. Those
            of an earlier release may need it.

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
        stages = copies.pop(STAGES).astype(np.uint8).tobytes() if STAGES in copies else None
        table = StateTable(tx, tree_to_load(tx, params, like, copies), like)
        saved = read_arrays(copies, table, stages, saved_from)
        return restore(saved, table, Options(partial))[0]


def exported(tx: Transform, state: PyTree, params: PyTree) -> tuple[dict[str, np.ndarray], str]:
    """The arrays by name, and the description of the chain."""
    if state_in(state) is not state:
        raise Misuse(
            f"expected the optimizer's state, but found a {type(state).__name__} that holds one. "
            "Pass its `opt_state`, and save the weights and the step separately."
        )
    table = StateTable(tx, tree_of_state(tx, params, state), state, is_read=True)
    arrays, scalars = {}, dict[str, dict[str, Saved]]()
    for stage in table.stages.values():
        for entry in stage.entries:
            values = table.read(entry)
            for replica, i in np.ndindex(values.shape[:2]):
                name = f"{stage.name}/{entry.fields[i]}"
                name = name if len(values) == 1 else of_replica(name, replica)
                arrays[name] = np.asarray(values[replica, i, ...], order="C")
            if not entry.params:
                scalars.setdefault(stage.name, {})[entry.fields[0]] = Saved.of(values[:, 0])
    return arrays, records.encode(records.describe(table, scalars))
