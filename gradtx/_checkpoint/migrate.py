"""Carrying a state to another chain or model, on the devices."""

from collections.abc import Callable, Mapping

import jax

from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint.live import placement_after, read_state
from gradtx._checkpoint.masters import Residuals
from gradtx._checkpoint.renaming import Rename, successors
from gradtx._checkpoint.report import MigrationReport, account, next_rates
from gradtx._checkpoint.restore import MOST, Options, restore
from gradtx._checkpoint.table import StateTable
from gradtx._spec import compat
from gradtx._spec.arguments import Flag, Function, PyTree, check_argument
from gradtx._spec.errors import Misuse, blaming, quoted
from gradtx._spec.trees import Tree


def migrate_state(
    old_tx: Transform,
    state: PyTree,
    old_params: PyTree,
    new_tx: Transform,
    new_params: PyTree,
    rename: Rename = None,
    *,
    like: PyTree = None,
    partial: bool = False,
    restart_schedules: bool = False,
    report: Callable[[MigrationReport], object] | None = print,
) -> PyTree:
    """The state of `new_tx` for `new_params` that continues `state`.

    Slots follow their parameters into other groups, formats and shardings. Those of a parameter
    that has grown are padded at the end of each axis. New and unfrozen parameters start afresh,
    and newly frozen ones lose their slots. Only scalars visit the host. `state` stays as it is, and
    shares no buffer with the result. Call it outside `jit`, and in every process.

    Args:
        old_params: One copy, like `new_params`. Its values are read only where master weights come,
            go or change, and it may otherwise be abstract.
        rename: A dict from old paths of parameters or modules, such as "encoder/0", to new ones,
            or a function of a parameter's path. `None` for a path drops its state.
        like: A state, real or abstract, whose containers, replica axis and shardings the result
            takes. Without it they follow `new_params`, and the replicas of `state`.
        partial: Drop the slots that nothing can take, as after a change of algorithm.
        restart_schedules: Start the schedules from step 0, and keep the slots. Otherwise they go
            on from the step that the run has reached.
        report: It is called with the `MigrationReport`. `None` keeps quiet.

    Raises:
        ValueError: Some state has no place, has shrunk, or would mean something else. Or a
            leaf would share a step count that is not its own, which `count_per_leaf` solves.

    Examples:
        >>> tx, old, new = gradtx.adam(0.1), {"a": jnp.ones(2)}, {"b": jnp.ones(3)}
        >>> _, state = tx.step(old, tx.init(old), old)
        >>> state = gradtx.migrate_state(tx, state, old, tx, new, rename={"a": "b"})
        migrate_state kept 3 entries.
          padded 2, (2,) to (3,): 'adam/mu/b', 'adam/nu/b'
          moved 2: 'adam/mu/b', 'adam/nu/b'
          rate: 0.1 before, 0.1 after
    """
    old_tx, new_tx = (as_transform(tx, "migrate_state") for tx in (old_tx, new_tx))
    partial = check_argument(Flag, partial, "migrate_state: `partial`")
    restart = check_argument(Flag, restart_schedules, "migrate_state: `restart_schedules`")
    report = check_argument(Function | None, report, "migrate_state: `report`")
    with blaming("migrate_state"):
        for name, tree in ("state", state), ("new_params", new_params):
            if any(
                isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree)
            ):
                raise Misuse(f"`{name}` must hold real arrays. Call this outside `jit`.")
        trees = compat.pmap_results_on_mesh((state, old_params, new_params, like))
        state, old_params, new_params, like = trees
        old = StateTable(old_tx, old_params, state, is_read=True)
        where = placement_after(old, Tree(new_params), bool(new_tx._program.replica_axes))
        new = StateTable(new_tx, new_params, like, where=where)
        if like is None:
            new.refuse_local_shards(old.arrays.values())

        places, done = successors(old.params, new.params, rename), MigrationReport()
        _check_none_is_gone(old, places, partial)
        residuals = Residuals(old, new, places, done)
        saved, left = read_state(old, new, places, without=residuals.old_names())
        result, transfers = restore(saved, new, Options(partial, True, restart, residuals.makers()))
        residuals.report_dropped()
    if report:
        done.dropped.extend(left)
        account(done, saved, transfers)
        done.rates_before.update(next_rates(old, saved.values))
        done.rates_after.update(next_rates(new, {x.name: x.values for x in transfers}))
        report(done)
    return result


def _check_none_is_gone(old: StateTable, places: Mapping[int, int | None], partial: bool) -> None:
    """Refuses to drop the slots of a parameter that may only have been renamed."""
    owners = {at for entry in old.entries() for at in entry.params}
    gone = [old.params.paths[at] for at in sorted(owners - places.keys())]
    if gone and not (partial and owners & places.keys()):
        hint = " `partial=True` drops it too." if owners & places.keys() else ""
        raise Misuse(
            f"`new_params` lacks {quoted(gone, MOST)}. Give `rename` their new paths, or `None` to "
            f"drop their state.{hint}"
        )
