"""`migrate_state`, which builds the new state site by site."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.memory import on_device
from gradtx._chain.chain import as_transform
from gradtx._chain.transform import Transform
from gradtx._checkpoint.index import StateEntry, is_key
from gradtx._checkpoint.migration import views
from gradtx._checkpoint.migration.devices import Workplace
from gradtx._checkpoint.migration.mapping import StateMapping, fits_into
from gradtx._checkpoint.migration.masters import carried_over, remainders
from gradtx._checkpoint.migration.renaming import Rename
from gradtx._checkpoint.migration.report import MigrationReport
from gradtx._checkpoint.shown import as_shown
from gradtx._spec import compat, numerics
from gradtx._spec.arguments import Flag, Function, PyTree, check_argument
from gradtx._spec.errors import Misuse, blaming, listing, warn
from gradtx._spec.trees import dtype_of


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
    report: Callable[[MigrationReport], Any] | None = print,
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
    """
    old_tx, new_tx = (as_transform(tx, "migrate_state") for tx in (old_tx, new_tx))
    partial = check_argument(Flag, partial, "migrate_state: `partial`")
    report = check_argument(Function | None, report, "migrate_state: `report`")
    with blaming("migrate_state"):
        for name, tree in ("state", state), ("new_params", new_params):
            if any(
                isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree)
            ):
                raise Misuse(f"`{name}` must hold real arrays. Call this outside `jit`.")
        trees = compat.pmap_results_on_mesh((state, old_params, new_params, like))
        state, old_params, new_params, like = trees
        old = views.view_of(old_tx, state, old_params, "`state`")
        new = views.view_after(old, new_tx, new_params, like)
        mapping = StateMapping(old, new, rename, partial)
        result = as_shown(new, _Builder(mapping).state(), like)
    for doubt in mapping.doubts:
        warn(f"migrate_state: {doubt}")
    if report:
        report(mapping.report)
    return result


class _Builder:
    def __init__(self, mapping: StateMapping) -> None:
        self.mapping, self.old, self.new = mapping, mapping.old, mapping.new
        self.was, self.now = remainders(self.old.index), remainders(self.new.index)
        self.predecessors = {b: a for a, b in mapping.successors.items() if b is not None}
        self.lost: list[str] = []
        """The parameters whose float32 weights do not come out as they were."""

    def state(self) -> PyTree:
        state = self.new.filled(self._arrays)
        for before, remainder in self.was.items():
            at = self.mapping.successors.get(before)
            if at not in self.now:
                self.mapping.report.dropped.append(remainder.name)
                if at is not None:
                    self._converted(before, at, Workplace(self.new.index.tree.values[at]))
        if self.lost:
            self.mapping.doubts.append(
                f"the float32 weights of {listing(self.lost)} are not kept in full: `new_params` "
                "and the new state do not add up to them. To go on in float32, take `new_params` "
                "from `master_params(old_tx, state, old_params)`. To go on with master weights, "
                "round those to the nearest."
            )
        return state

    def _arrays(self, site: StateEntry) -> list[Any]:
        is_residual = site.names[0] in self.mapping.residuals
        if not (site.layout.shape or is_residual):
            return self.new.placed(site, self.mapping.source.values(site))
        models = [self.new.models[keys] for keys in site.parts]
        place, entries, starts = Workplace(models[0]), [], []
        for i in range(len(site.names)):
            found = [self._residual(site, i, place)] if is_residual else self.mapping.found(site, i)
            entry = found[0] if found else None
            is_whole = entry is not None and entry.shape == site.layout.shape
            entries.append(entry)
            starts.append(None if is_whole else self._start(site, i))
        arrays = place.build(self.new.form(site), models, entries, starts)
        pairs = zip(arrays, models, strict=True)
        return [compat.key_like(x, model) if is_key(model) else x for x, model in pairs]

    def _start(self, site: StateEntry, i: int) -> Any:
        """A fresh entry, or the number that fills it."""
        if site.slot is None:
            return site.first(i)
        if not callable(site.slot.init):
            return np.asarray(site.slot.init).astype(site.layout.dtype)
        param = jnp.asarray(on_device(self.new.index.tree.values[site.params[i]]))
        return site.slot.init(param.astype(numerics.wide(param.dtype)))

    def _residual(self, site: StateEntry, i: int, place: Workplace) -> Any:
        at, name, report = site.params[i], site.names[i], self.mapping.report
        before = self.predecessors.get(at)
        if before is None:
            report.started.append(name)
            return None
        old, new = self.old.index.tree.values[before], self.new.index.tree.values[at]
        was, now, same_dtype = self.was.get(before), self.now[at], dtype_of(old) == dtype_of(new)
        if (was is None and same_dtype) or not fits_into(np.shape(old), np.shape(new)):
            report.started.append(name)
            return self._converted(before, at, place) if was else None
        if was and was.name != name:
            report.moved[name] = was.name
        if np.shape(old) != np.shape(new):
            report.padded[name] = f"{np.shape(old)} to {np.shape(new)}"
        if was and same_dtype and was.residual == now.residual:
            if name not in report.padded:
                report.kept.append(name)
            return self.mapping.held(was.site, was.member)
        report.converted[name] = f"from {dtype_of(old)} weights" + " and their residuals" * bool(
            was
        )
        return self._converted(before, at, place)

    def _converted(self, before: int, at: int, place: Workplace) -> Any:
        """The new residual, if there is one. Notes whether the weights come through."""
        old, new = self.old.index.tree.values[before], self.new.index.tree.values[at]
        was, now, path = self.was.get(before), self.now.get(at), self.new.index.tree.paths[at]
        if not fits_into(np.shape(old), np.shape(new)):
            raise Misuse(
                f"the master weights of {path!r} cannot go from shape {np.shape(old)} to "
                f"{np.shape(new)}. To start that parameter afresh, give it `None` in `rename`."
            )
        if isinstance(old, jax.ShapeDtypeStruct):
            raise Misuse(f"the master weights of {path!r} change, so `old_params` must be real.")
        convert = functools.partial(carried_over, was and was.residual, now and now.residual)
        held = was and self.mapping.held(was.site, was.member)
        residual, is_lost = place.run(convert, held, old, new)
        if is_lost:
            self.lost.append(path)
        return residual
