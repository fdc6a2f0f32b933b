"""How the fields of Optax's state classes correspond to the entries of our stages.

`from_optax`, `gradtx.optax` and `metrics` all read this table. It knows the classes by name, since
many are private. A field that a row does not mention has the name of its entry.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from gradtx._spec import compat, numerics
from gradtx._spec.trees import Tree, is_array
from gradtx._spec.values import Value

Fields = dict[str, Any]

INNER = ("inner_state", "inner_opt_state", "base_optimizer_state")
"""The fields in which a wrapper keeps the state of what it wraps."""
PARTITIONS = ("PartitionState", "MultiTransformState")
INJECTIONS = ("InjectStatefulHyperparamsState", "InjectHyperparamsState")
RATE_COUNTER, DECAY_COUNTER = COUNTERS = ("ScaleByScheduleState", "WeightDecaySchedule")
"""The classes that only count the steps of a schedule."""

# No stage has an entry for these. A row works them out, or they never change.
_ONLY_THEIRS = ("avg_value", "count_m2", "last_finite", "ns_coeffs", "step_count")


class Row:
    """The stages that a class belongs to, and the fields that have another name there."""

    def __init__(self, *stages: str, **renamed: str) -> None:
        self.stages, self._renamed = stages, renamed

    def scalars(self, fields: Fields) -> Fields:
        """The stage's entries, of which only the scalars are sure to be in our form."""
        return {self.entry_of(name): x for name, x in fields.items() if name not in _ONLY_THEIRS}

    def entries(self, fields: Fields, stage: Any) -> Fields:
        """The stage's entries, as far as Optax keeps them."""
        return self.scalars(fields)

    def fields(self, entries: Fields, old: Fields, stage: Any) -> Fields:
        """The inverse of `entries`. `old` is abstract when the state is first made."""
        names = {field: self.entry_of(field) for field in old}
        return {field: entries[name] for field, name in names.items() if name in entries}

    def for_steps(self) -> "Row":
        """The row for a stage that is about to step, and may take arrays in Optax's form."""
        return self

    def entry_of(self, field: str) -> str:
        return self._renamed.get(field, field)

    def is_filler(self, x: object) -> bool:
        """Whether Optax keeps this array in a slot only because it cannot keep nothing."""
        return False


class _Window(Row):
    """Optax keeps the mean so far, and clears it when the window ends. We keep the sum."""

    def entries(self, fields: Fields, stage: Any) -> Fields:
        seen = jnp.asarray(fields["mini_step"], jnp.float32)

        def total(x: Any) -> jax.Array:
            return numerics.scaled(x, seen if stage.mean else None, numerics.wide(x.dtype))

        sums = jax.tree.map(total, fields["acc_grads"])
        return self.scalars(fields) | {"weight": seen, "sum": sums}

    def fields(self, entries: Fields, old: Fields, stage: Any) -> Fields:
        fields, seen = super().fields(entries, old, stage), entries["mini_step"]
        if isinstance(old["mini_step"], jax.ShapeDtypeStruct):
            return fields

        def so_far(total: Any) -> Any:
            if stage.mean:
                total = total / jnp.maximum(seen, 1).astype(total.dtype)
            return jnp.where(seen == 0, 0, total)

        return fields | {"acc_grads": jax.tree.map(so_far, entries["sum"])}

    def for_steps(self) -> Row:
        return Row(*self.stages, gradient_step="windows")


class _Guard(Row):
    def scalars(self, fields: Fields) -> Fields:
        return super().scalars(fields) | {"skipped": jnp.logical_not(fields["last_finite"])}

    def fields(self, entries: Fields, old: Fields, stage: Any) -> Fields:
        last_finite = jnp.equal(entries["consecutive_skips"], 0)
        return super().fields(entries, old, stage) | {"last_finite": last_finite}


class _Plateau(Row):
    def scalars(self, fields: Fields) -> Fields:
        mean = jnp.asarray(fields["avg_value"])
        total = numerics.scaled(mean, fields["count"], numerics.wide(mean.dtype))
        return super().scalars(fields) | {"value_sum": total}

    def fields(self, entries: Fields, old: Fields, stage: Any) -> Fields:
        total = jnp.asarray(entries["value_sum"])
        mean = numerics.ratio(total, jnp.asarray(entries["values_seen"], total.dtype))
        return super().fields(entries, old, stage) | {"avg_value": mean}


class _ScheduleFree(Row):
    """Optax counts from one."""

    def scalars(self, fields: Fields) -> Fields:
        return super().scalars(fields) | {"count": fields["step_count"] - 1}

    def fields(self, entries: Fields, old: Fields, stage: Any) -> Fields:
        step_count = numerics.increment(entries["count"])
        return super().fields(entries, old, stage) | {"step_count": step_count}


class _Ademamix(Row):
    """Optax counts twice."""

    def fields(self, entries: Fields, old: Fields, stage: Any) -> Fields:
        return super().fields(entries, old, stage) | {"count_m2": jnp.copy(entries["count"])}


class _Sm3(Row):
    """Optax's `mu` has a list of one vector for each axis, where we have them end to end."""

    def entries(self, fields: Fields, stage: Any) -> Fields:
        def joined(vectors: Any) -> Any:
            if not is_list(vectors):
                return vectors
            return jnp.concatenate([_sharded_as(x, None) for x in vectors], axis=-1)

        def is_list(x: object) -> bool:
            return isinstance(x, list) and bool(x) and all(map(is_array, x))

        return fields | {"mu": jax.tree.map(joined, fields["mu"], is_leaf=is_list)}

    def fields(self, entries: Fields, old: Fields, stage: Any) -> Fields:
        def cut(whole: Any, vectors: Any) -> Any:
            vectors = jax.tree.leaves(vectors)
            if not is_array(whole):
                return whole and [whole] * len(vectors)
            parts = lax.split(whole, [x.shape[-1] for x in vectors], axis=whole.ndim - 1)
            return list(map(_sharded_as, parts, vectors))

        mu = Tree(entries["mu"])
        before = mu.split(old["mu"], "SM3's `mu`")
        return {"mu": mu.like(list(map(cut, mu.values, before))), "nu": entries["nu"]}


def _sharded_as(x: jax.Array, model: Any) -> jax.Array:
    """On Explicit axes, `x` with the sharding of `model`, or replicated without one."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x
    spec = PartitionSpec() if model is None else jax.typeof(model).sharding.spec
    return compat.reshard(x, sharding.update(spec=spec))


class _Factored(Row):
    def is_filler(self, x: Any) -> bool:
        return is_array(x) and x.shape == (1,)


TABLE: dict[str, Row] = {
    "AddNoiseState": Row("add_noise"),
    "ApplyIfFiniteState": _Guard(
        "skip_nonfinite", notfinite_count="consecutive_skips", total_notfinite="total_skips"
    ),
    "EmaState": Row("ema"),
    "FactoredState": _Factored("adafactor"),
    "MultiStepsState": _Window("accumulate", gradient_step="windows", acc_grads="sum"),
    "MuonState": Row("muon"),
    "ProdigyState": Row("prodigy"),
    "ReduceLROnPlateauState": _Plateau(
        "reduce_on_plateau", scale="plateau_scale", count="values_seen"
    ),
    "ScaleByAdaDeltaState": Row("adadelta"),
    "ScaleByAdamState": Row("adam", "adamax", "radam", "yogi"),
    "ScaleByAdanState": Row("adan", t="count"),
    "ScaleByAdemamixState": _Ademamix("ademamix"),
    "ScaleByAmsgradState": Row("amsgrad"),
    "ScaleByBeliefState": Row("adabelief"),
    "ScaleByLionState": Row("lion"),
    "ScaleByNovogradState": Row("novograd"),
    "ScaleByRStdDevState": Row("rmsprop"),
    "ScaleByRStdDevWithCountState": Row("rmsprop"),
    "ScaleByRmsState": Row("rmsprop"),
    "ScaleByRmsWithCountState": Row("rmsprop"),
    "ScaleByRpropState": Row("rprop"),
    "ScaleByRssState": Row("adagrad"),
    "ScaleBySM3State": _Sm3("sm3"),
    "ScheduleFreeState": _ScheduleFree("schedule_free"),
    "TraceState": Row("trace"),
    "ZeroNansState": Row("zero_nans"),
    **dict.fromkeys(INJECTIONS, Row("inject_hyperparams")),
    **dict.fromkeys(COUNTERS, Row()),
}


def kind_of(state: object) -> str:
    """The name of a named tuple's class. Empty for anything else, and for a transform."""
    is_named = isinstance(state, tuple) and hasattr(state, "_fields")
    return type(state).__name__ if is_named and not isinstance(state, Value) else ""


def own_fields(state: Any) -> Fields:
    """The fields of a named tuple, without the states that it wraps."""
    fields: Mapping[str, Any] = state._asdict()
    return {name: x for name, x in fields.items() if name not in INNER}


def classes_of(stage_name: str) -> tuple[str, ...]:
    """The classes in which Optax may keep the state of a stage."""
    return tuple(kind for kind, row in TABLE.items() if stage_name in row.stages)
