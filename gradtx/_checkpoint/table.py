"""The table of a state's entries, through which it is read and written."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.memory import on_host
from gradtx._chain.flow import Flow
from gradtx._chain.foreign import GradientTransformation
from gradtx._chain.meshes import mesh_of, named_sharding
from gradtx._chain.plans import Opaque, blank_flow, over_arrays
from gradtx._chain.program import Node, States
from gradtx._chain.transform import Transform
from gradtx._checkpoint.entries import Entry, StageEntries, plain, stages_of
from gradtx._checkpoint.forms import Form, Saved
from gradtx._checkpoint.fresh import Placement, abstract_state
from gradtx._checkpoint.names import spell_path
from gradtx._checkpoint.placing import placed
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, quoted, sentences
from gradtx._spec.trees import Tree, is_array, longest_prefix, parameter_of
from gradtx._storage.formats import Shape


class StateTable:
    """The entries of one state, real or abstract, by stage.

    Args:
        state: Without one, the table is that of a fresh state, which lies as `where` says.
        is_read: The state is to be read. Then `None` is a state too.
    """

    def __init__(
        self,
        tx: Transform,
        params: PyTree,
        state: PyTree = None,
        where: Placement = Placement(),  # noqa: B008
        is_read: bool = False,
    ) -> None:
        what = "`state`" if is_read else "`like`"
        self.tx = tx if tx._runs_stages else _as_foreign(tx)
        self.program, self.params, self._given = self.tx._program, Tree(params), state
        self.paths = [spell_path(keys) for keys in self.params.keys]
        self._lay_out = functools.cache(self._planned)
        self.in_order = self._lay_out(1)[1]
        """All the stages, those without entries too."""
        self.is_sharded = any(x.form.layout.shard_axis is not None for x in self.entries())

        is_fresh = state is None and not is_read
        self._state = Tree(self._fresh(where) if is_fresh else self._by_stage(state, what))
        self.models = dict(zip(self._state.keys, self._state.values, strict=True))
        """What the state holds at each position."""
        self.arrays = {k: x for k, y in self.models.items() if is_array(x := plain(y))}
        self._leave_out_absent_scalars()
        self._check_positions(what)
        self.lead = self._leading_axes()
        if self.is_sharded:
            self.refuse_local_shards(self.arrays.values())
            self.in_order = self._lay_out(self._shards())[1]
            self._leave_out_absent_scalars()
        self.in_order = [
            stage._replace(entries=[self._as_stored(x, what) for x in stage.entries])
            for stage in self.in_order
        ]
        self.stages = {stage.name: stage for stage in self.in_order if stage.entries}

    def entries(self) -> Iterator[Entry]:
        return (entry for stage in self.in_order for entry in stage.entries)

    @functools.cached_property
    def trained(self) -> frozenset[str]:
        """The paths of all the leaves that enter the chain."""
        leaves = blank_flow(self.program, self.params).leaves
        return frozenset(self.paths[leaf.members[0]] for leaf in leaves)

    @functools.cached_property
    def replicas(self) -> int | None:
        """How many replicas the chain averages over. `None` if the state does not show it."""
        axes = self.program.replica_axes
        if not axes:
            return 1
        if self._replica_axes_in_lead:
            return math.prod(self.lead[-len(axes) :])
        mesh = mesh_of(self.arrays.values()) or mesh_of(self.params.values)
        if mesh and set(axes) <= set(mesh.shape):
            return math.prod(mesh.shape[axis] for axis in axes)
        pieces = max((x.form.pieces for x in self.entries()), default=1)
        return pieces if pieces > 1 and len(axes) == 1 else None

    @functools.cached_property
    def _replica_axes_in_lead(self) -> int:
        """None are under `shard_map`, whose mesh has axes that no leading axis is cut over."""
        axes, first = self.program.replica_axes, next(iter(self.arrays.values()), None)
        if (sharding := named_sharding(first)) and set(axes) <= set(sharding.mesh.shape):
            used = jax.tree.leaves(tuple(sharding.spec)[: len(self.lead)])
            if not set(axes) <= set(used):
                return 0
        return len(axes) if len(self.lead) >= len(axes) else 0

    @property
    def has_runs(self) -> bool:
        """Whether any leading axis may count separate runs, as in a sweep."""
        return len(self.lead) > self._replica_axes_in_lead

    def refuse_local_shards(self, arrays: Iterable[jax.Array]) -> None:
        """Raises `Misuse` if shards that lie as `arrays` do would be only this process's."""
        is_local = all(getattr(x, "is_fully_addressable", False) for x in arrays)
        if self.is_sharded and self.lead and is_local and jax.process_count() > 1:
            raise Misuse(
                "under `pmap`, each process sees only its own shards of `shard_state=True`. Use "
                "`shard_map` and `state_shardings`, whose arrays span the processes."
            )

    def is_replicated(self, form: Form) -> bool:
        """Whether all the copies of an entry are known to be the same."""
        return not (self.has_runs or form.per_replica)

    def read(self, entry: Entry, fetch: Callable[[jax.Array], Any] | None = None) -> np.ndarray:
        """The values as `[copy, member, *shape]`, with one copy if all are the same.

        `fetch` brings each array within this host's reach.
        """
        form, arrays = entry.form, [self.arrays[keys] for keys in entry.parts]
        arrays, name = list(map(fetch, arrays)) if fetch else arrays, spell_path(entry.keys)
        if not all(getattr(x, "is_fully_addressable", True) for x in arrays):
            raise Misuse(f"{name!r} is spread over several hosts. Save it with Orbax.")
        if self.is_replicated(form) and form.layout.shard_axis is None:
            return form._replace(lead=(), pieces=1).read([self._one_replica(x) for x in arrays])
        values = form.read([np.asarray(x) for x in arrays])
        if all(x.tobytes() == values[0].tobytes() for x in values[1:]):
            return values[:1]
        if form.layout.shard_axis is not None:
            raise Misuse(
                f"the shards of {name!r} must lie along the last of the state's replica axes "
                f"{self.lead}, and be the same along the others."
            )
        return values

    def held(self, entry: Entry, member: int) -> Saved:
        """A member whose arrays stay where they are."""
        arrays = [self.arrays[keys] for keys in entry.parts]
        arrays = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in arrays]
        return Saved(entry.form, arrays, member, is_replicated=self.is_replicated(entry.form))

    def write(self, value_of: Callable[[str, str], Saved | None]) -> PyTree:
        """A state like this one, from the value for each stage and field. It may keep their memory.

        What a value lacks, in whole or in part, is as in a fresh state.
        """
        arrays = dict(self.models)
        for name, stage in self.stages.items():
            for entry in stage.entries:
                values = [value_of(name, field) for field in entry.fields]
                starts = [
                    None
                    if x and x.shape == entry.form.layout.shape
                    else entry.first_value(i, self.params)
                    for i, x in enumerate(values)
                ]
                models = [self.models[keys] for keys in entry.parts]
                parts = placed(entry.form, values, starts, models)
                # An abstract state may not tell its memory, and `pmap` cannot use the host's.
                if entry.on_host and not isinstance(models[0], jax.Array) and not self.lead:
                    parts = list(map(on_host, parts))
                arrays.update(zip(entry.parts, parts, strict=True))
        return self.shown(list(arrays.values()))

    def shown(self, values: Sequence[Any]) -> PyTree:
        """A state with these in the places of `models`, in the containers that `tx` takes."""
        state, params = self._state.like(values), self.params.source
        if not _is_drop_in(self.tx):
            return self.tx._as_shown(state, params)
        init, arrays = over_arrays(self.tx.init, params)
        like = self._given
        models = jax.eval_shape(init, arrays) if like is None else jax.eval_shape(lambda: like)
        leaves, structure = jax.tree.flatten(self.tx._as_shown(state, params, models))
        # What only Optax keeps, such as the moments of an integer leaf, starts afresh.
        if rest := [i for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)]:
            fresh = jax.jit(lambda x: [jax.tree.leaves(init(x))[i] for i in rest])(arrays)
            for i, x in zip(rest, fresh, strict=True):
                leaves[i] = jnp.broadcast_to(x, self.lead + x.shape)
        return jax.tree.unflatten(structure, leaves)

    def _planned(self, replicas: int) -> tuple[States, list[StageEntries]]:
        flows: dict[Node, Flow] = {}
        plan = self.program.plan(blank_flow(self.program, self.params, replicas), flows.__setitem__)
        if not self.tx._runs_stages:  # Alone, it is given the parameters as they are.
            plan = dict.fromkeys(plan, Opaque(lambda tree: self.tx.init(tree.source)))
        stages = list(stages_of(self.program, plan, flows, self.paths))
        names = (
            f"{stage.name}/{field}" for stage in stages for x in stage.entries for field in x.fields
        )
        if repeated := [name for name, n in collections.Counter(names).items() if n > 1]:
            raise Misuse(f"several leaves have the path in {quoted(repeated)}.")
        return plan, stages

    def _fresh(self, where: Placement) -> States:
        axes = self.program.replica_axes
        state = abstract_state(
            lambda n: self._lay_out(n)[0], self.params, axes, self.is_sharded, where
        )
        if not _is_drop_in(self.tx):
            return state
        if self.is_sharded:
            raise Misuse(
                "a `gradtx.optax` chain with `shard_state=True` needs `like`: its fresh state."
            )
        # Optax's state has fewer entries than the plan, and other dtypes.
        init, arrays = over_arrays(lambda x: self.tx._kept(self.tx.init(x)), self.params.source)
        kept, tree = Tree(jax.eval_shape(init, arrays)), Tree(state)
        dtypes = {k: x.dtype for k, x in zip(kept.keys, kept.values, strict=True) if is_array(x)}
        pairs = zip(tree.keys, tree.values, strict=True)
        return tree.like(
            [x.update(dtype=dtypes[k]) if k in dtypes and is_array(x) else None for k, x in pairs]
        )

    def _by_stage(self, state: PyTree, what: str) -> States:
        if not _is_drop_in(self.tx):
            return self.tx._by_stage(state)
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(state)):
            raise Misuse(f"for a chain of `gradtx.optax`, {what} must hold real arrays.")
        tree = Tree(self.tx._kept(state))
        expected = {keys for entry in self.entries() for keys in entry.parts}
        fields = {y.keys[: len(x.keys) + 1]: None for x in self.in_order for y in x.entries}
        values = list(tree.values)
        for i, at in enumerate(parameter_of(tree, self.params)):
            # Optax has slots for integer leaves too, and one element in place of an unused slot.
            is_idle = at is not None and self.paths[at] not in self.trained
            is_filler = getattr(values[i], "shape", ())[-1:] == (1,)
            # It also has slots where the engine needs none, as in a window of one call.
            is_unused = longest_prefix(tree.keys[i], fields) is None
            if tree.keys[i] not in expected and (is_idle or is_filler or is_unused):
                values[i] = None
        return tree.like(values)

    def _leave_out_absent_scalars(self) -> None:
        """Optax's state does not have all the scalars that the engine has."""
        if _is_drop_in(self.tx):
            self.in_order = [
                stage._replace(
                    entries=[x for x in stage.entries if x.params or x.keys in self.arrays]
                )
                for stage in self.in_order
            ]

    def _check_positions(self, what: str) -> None:
        expected = dict.fromkeys(keys for entry in self.entries() for keys in entry.parts)
        missing = [spell_path(keys) for keys in expected if keys not in self.arrays]
        extra = [spell_path(keys) for keys in self.arrays if keys not in expected]
        if missing or extra:
            raise Misuse(
                f"{what} is not this optimizer's state for these parameters."
                + sentences({"It lacks": missing, "It should not have": extra})
            )

    def _leading_axes(self) -> Shape:
        for entry in sorted(self.entries(), key=lambda x: bool(x.params))[:1]:
            found = self.arrays[entry.parts[0]].shape
            return tuple(found[: max(len(found) - len(entry.form.shapes[0]), 0)])
        return ()

    def _shards(self) -> int:
        if self.lead:
            return self.lead[-1]
        axis = self.program.replica_axes[-1]
        for entry in (x for x in self.entries() if x.form.layout.shard_axis is not None):
            sharding = named_sharding(self.arrays[entry.parts[0]])
            used = jax.tree.leaves(tuple(sharding.spec)) if sharding else []
            if sharding and any(x != axis and sharding.mesh.shape[x] > 1 for x in used):
                raise Misuse(
                    f"{spell_path(entry.keys)!r} is cut over {quoted(used)}, but shards can only "
                    f"be put together over {axis!r} alone. Save this state with Orbax."
                )
        mesh = mesh_of(self.arrays.values()) or mesh_of(self.params.values)
        return mesh.shape.get(axis, 1) if mesh else 1

    def _as_stored(self, entry: Entry, what: str) -> Entry:
        """The entry with the replicas and the dtype that this state has."""
        form, arrays = entry.form, [self.arrays[keys] for keys in entry.parts]
        pieces = math.prod(self.lead) if self.lead else form.layout.shards
        if form.per_replica and form.layout.shape and not self.lead and pieces == 1:
            pieces = max(arrays[0].size // max(math.prod(form.shapes[0]), 1), 1)
        if not form.format and arrays[0].dtype != form.layout.dtype:
            form = form._replace(layout=form.layout.replace(dtype=arrays[0].dtype))
        form = form._replace(lead=self.lead, pieces=pieces)
        for keys, x, shape in zip(entry.parts, arrays, form.shapes, strict=True):
            if x.shape != shape:
                hint = " Shards from `shard_map` must still be on their mesh."
                raise Misuse(
                    f"{what} should have shape {shape} at {spell_path(keys)!r}, but has {x.shape}. "
                    "`params` must be one copy, without a replica axis."
                    + (hint if self.is_sharded and not self.lead else "")
                )
        return entry._replace(form=form)

    def _one_replica(self, x: jax.Array | np.ndarray) -> np.ndarray:
        """Fetches one device's copy, where that has all of a replica's, instead of all copies."""
        n = len(self.lead)
        held = x.addressable_data(0) if n and isinstance(x, jax.Array) else x
        whole = np.asarray(held if held.shape[n:] == x.shape[n:] else x)
        return whole[(0,) * n + (...,)]


def as_users_see_it(tx: Transform) -> Transform:
    """`tx`, as one foreign stage unless its state is a dict by stage."""
    return tx if tx._shows_stages else _as_foreign(tx)


def _as_foreign(tx: Transform) -> Transform:
    """`tx` as one stage, whose entries are the arrays of its state as users see it."""
    return GradientTransformation(tx.init, tx.update)


def _is_drop_in(tx: Transform) -> bool:
    """Whether it runs our stages, but shows their state in Optax's containers."""
    return not tx._shows_stages and tx._runs_stages
